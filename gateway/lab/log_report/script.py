"""Turns a stretch's lines into requests for the simulator, few enough to be quick."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import inf
from random import Random

from gateway.errors import CLIENT_LEFT
from gateway.lab.log_report.lines import FullLine
from gateway.lab.log_report.minutes import Stretch
from gateway.lab.workloads import request_logs
from gateway.lab.workloads.base import Request
from gateway.lab.workloads.request_logs import Logged, linked, logged_slo, of_its_kind

# A larger fleet is replayed as this many backends, with their share of the sessions.
MOST_BACKENDS = 8
# The simulator's work for a replay, in short requests; and the tokens that cost as much as one.
_MOST_WORK, _PROMPT_TOKENS, _OUTPUT_TOKENS = 6000, 20_000, 500
# The `phase` of a request whose outcome counts.
JUDGED = 1
_OVERLOADED = 429
_LONGEST_WAIT = 1800.0


@dataclass(frozen=True)
class Script:
    stretch: Stretch
    backends: int
    requests: list[Request]
    without_batch_work: list[Request]
    # The lines whose outcomes count, on the whole fleet.
    judged: list[FullLine]
    # About how long they all took, as logged.
    seconds: float


def make_script(lines: Sequence[FullLine], stretch: Stretch, backends: int) -> Script:
    played = sorted(filter(_is_load, lines), key=lambda line: (line.timestamp, line.request_id))
    kept = _share_of(_during(played, stretch), min(MOST_BACKENDS / backends, 1.0))
    while sum(map(_work, kept)) > _MOST_WORK and stretch.end - stretch.start > 1:
        stretch = stretch.shortened()
        kept = _during(kept, stretch)
    if sum(map(_work, kept)) > _MOST_WORK:
        kept = []
    judged = [line for line in played if _is_judged(line, stretch)]
    requests, urgent = _requests(kept, stretch), [line for line in kept if not line.is_batch]
    without_batch_work = _requests(urgent, stretch) if len(urgent) < len(kept) else requests
    longest = min(max([line.duration_ms / 1000 for line in urgent], default=0), _LONGEST_WAIT)
    seconds = kept[-1].timestamp - kept[0].timestamp + longest + 1 if kept else 0.0
    backends = min(backends, MOST_BACKENDS)
    return Script(stretch, backends, requests, without_batch_work, judged, seconds)


def _is_load(line: FullLine) -> bool:
    """It was served, or would have been with more backends. A fault says nothing of routing."""
    was_turned_away = line.status in (_OVERLOADED, CLIENT_LEFT) and line.outcome != "left"
    return line.input_tokens > 0 or (was_turned_away and not line.is_batch)


def _is_judged(line: FullLine, stretch: Stretch) -> bool:
    counts = line.outcome != "left" and line.status < 500 and not line.is_batch
    return counts and stretch.start <= line.timestamp < stretch.end


def _during(lines: list[FullLine], stretch: Stretch) -> list[FullLine]:
    return [line for line in lines if stretch.first <= line.timestamp < stretch.last]


def _work(line: FullLine) -> float:
    return 1 + line.input_tokens / _PROMPT_TOKENS + line.output_tokens / _OUTPUT_TOKENS


def _share_of(lines: list[FullLine], share: float) -> list[FullLine]:
    """Whole sessions, taken evenly from the lightest to the heaviest to keep the load true."""
    tokens: dict[str | int, int] = {}
    for index, line in enumerate(lines):
        computed = line.input_tokens - line.cached_tokens + line.output_tokens
        tokens[line.session or index] = tokens.get(line.session or index, 0) + computed
    ranked = enumerate(sorted(tokens, key=tokens.__getitem__))
    kept = {name for n, name in ranked if int((n + 1) * share + 0.5) > int(n * share + 0.5)}
    return [line for index, line in enumerate(lines) if (line.session or index) in kept]


def _requests(lines: list[FullLine], stretch: Stretch) -> list[Request]:
    served = [line for line in lines if line.input_tokens and not line.is_batch]
    if not served:
        return []
    by_class: dict[str, list[FullLine]] = {}
    for line in served:
        by_class.setdefault(line.slo_class, []).append(line)
    random, made = Random(0), []
    for line in lines:
        # The log has no sizes for a request that was not served, so it borrows another's.
        like = line if line.input_tokens else random.choice(by_class.get(line.slo_class, served))
        request = replace(
            _request(like),
            at=line.timestamp - lines[0].timestamp,
            took=line.duration_ms / 1000,
            phase=JUDGED * _is_judged(line, stretch),
        )
        if line.status == CLIENT_LEFT and not line.input_tokens:
            request = replace(request, patience=request.took)
        prefix = list(chain(*like.prefix))
        cached = like.cached_tokens if like.cached_is_reported else None
        if like is not line:
            # With the other's prefix it would be all cached, so it is only what that one computed.
            request = replace(request, prompt=max(like.input_tokens - like.cached_tokens, 1))
            prefix, cached = [], None
        made.append(request_logs.Line(request, line.session or "", prefix, cached))
    rows = linked(made)
    if rows[-1].at == rows[0].at:
        return rows
    # A turn that came before the last one had ended did not wait for it.
    return [
        row if r.follows is not None and row.at < rows[r.follows].at + rows[r.follows].took else r
        for row, r in zip(rows, Logged("log", rows, real_times=True).as_recorded(), strict=True)
    ]


def _request(line: FullLine) -> Request:
    ttft, tpot = ((ms or inf) / 1000 for ms in (line.ttft_slo_ms, line.tpot_slo_ms))
    slo = logged_slo(line.slo_class, ttft, tpot)
    request = Request(line.input_tokens, max(line.output_tokens, 1), slo=slo, tenant=line.tenant)
    if line.streamed is None and line.ttft_ms is None:
        # In a log of 0.2.0, that is how an answer in one piece shows.
        return of_its_kind(request, {"streamed": False, "inonepiece": True})
    kind = {"hastools": line.has_tools, "streamed": line.streamed, "canmove": line.can_move}
    kind |= {"inonepiece": line.in_one_piece, "canhandoff": line.can_hand_off}
    return of_its_kind(request, kind)
