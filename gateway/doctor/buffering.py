"""Whatever stands in front of the running gateway passes each event on at once."""

from contextlib import closing
from itertools import pairwise

from gateway.doctor.findings import Finding
from gateway.doctor.reached import CallFailed, Reached, Stream, TimedOut
from gateway.http.transport import Pool

_TOKENS = 48
# OpenAI's clients accept gzip, and a proxy that compresses is the commonest that buffers.
_AS_A_CLIENT = {"accept-encoding": "gzip"}
# Events that are this close together came in one piece.
_TOGETHER = 0.001
_MOST_IN_A_PIECE = 4


async def check(url: str | None, key: str | None, backends: list[Reached]) -> Finding:
    if url is None:
        why = "give the URL that clients use, to check for buffering"
        return Finding("skipped", "proxy", "--through", why)
    if not backends:
        return Finding("skipped", "proxy", "--through", "no backend can answer")
    body = backends[0].completion(16, _TOKENS)
    try:
        with (
            closing(Pool(url, key)) as pool,
            closing(Stream(pool, "/v1/completions", body, _AS_A_CLIENT)) as stream,
        ):
            await stream.events(2 * _TOKENS)
    except CallFailed as error:
        fix = "Start the gateway, and check the proxy's route to it."
        if error.status in (401, 403):
            fix = "Give --client-key a client's key."
        elif error.status == 429:
            fix = "The gateway is busy, or this key is over its limit: try again when it is quiet."
        elif isinstance(error, TimedOut):
            fix = "See whether the request reached the gateway, and whether it waits in the queue."
        return Finding("failed", "proxy", url, f"a streamed request failed: {error}", fix)
    events = len(stream.times)
    pieces = 1 + sum(b - a > _TOGETHER for a, b in pairwise(stream.times))
    detail = f"{events} events came in {pieces} piece" + "s" * (pieces > 1)
    if events > _MOST_IN_A_PIECE * pieces:
        fix = "In nginx: proxy_buffering off; proxy_http_version 1.1; and no gzip of events."
        return Finding("failed", "proxy", url, f"it buffers streams: {detail}", fix)
    return Finding("ok", "proxy", url, detail)
