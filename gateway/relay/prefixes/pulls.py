"""Moves a prompt's prefix from the backend that has it into another's prefix cache.

A pull is a hand-off of its own: two calls for one token, on the very same ids. The request itself
follows unchanged, as it does after slices. So a pull that fails, or that is evicted, or whose ids
are not quite the prompt's, costs time but cannot change the answer.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from time import monotonic
from typing import Any

import httpx
import msgspec

from gateway.backends.connectors.base import Connector, Lease
from gateway.backends.server import Server
from gateway.errors import Refusal
from gateway.http.patience import patience
from gateway.prompts.body import Route
from gateway.relay.answer import Check, Json, leg_headers
from gateway.relay.commands import Ask, EndPull
from gateway.relay.faults import MALFORMED, Fault, token_count
from gateway.relay.forms import form_of
from gateway.relay.prefixes.prompt_ids import PromptIds
from gateway.relay.reader import LegReader
from gateway.relay.request import Request
from gateway.relay.services import Services
from gateway.scheduling.decisions import Start

# /v1/responses cannot be tokenized, so its whole prompt is exported, which also gives its ids.
_RESPONSE_EXPORT = {
    **{"stream": False, "stream_options": None, "store": False},
    **{"max_output_tokens": 1, "enable_response_messages": True},
}


class Outcome(StrEnum):
    PULLED = "pulled"
    DECLINED = "declined"
    EXPORT_FAILED = "export_failed"
    IMPORT_FAILED = "import_failed"


@dataclass(slots=True)
class _Export:
    lease: Lease | None = None
    ids: Sequence[int] = ()
    # What the source had, rather than computed for us.
    cached: int | None = None


class Pull:
    def __init__(
        self, services: Services, request: Request, ids: PromptIds, trace: Mapping[str, str]
    ) -> None:
        self._cluster, self._settings = services.cluster, services.settings
        self._request, self._ids, self._trace = request, ids, trace

    def fetch(self, start: Start) -> Check[EndPull]:
        return EndPull((yield from self._fetch(start)))

    def _fetch(self, start: Start) -> Check[Outcome]:
        ids: Sequence[int] = ()
        if self._request.is_stitched:
            if not (ids := (yield from self._ids.find(start.backend))):
                return Outcome.DECLINED
        elif 2 * start.pull_tokens < start.job.prompt_tokens:
            return Outcome.DECLINED  # The source would compute more than it has.
        source = self._cluster.servers.get(start.pull_from)
        target = self._cluster.servers[start.backend]
        if not (source and (connector := _connector_between(source, target, self._request.model))):
            return Outcome.DECLINED
        ids = ids[: _prefix_length(start, len(ids), source.spec.block_size)]
        tokens = len(ids) or start.job.prompt_tokens
        seconds = self._patience(source, target, tokens), self._patience(target, target, tokens)

        def begin(_: httpx.AsyncClient) -> asyncio.Future[Outcome]:
            # It outlives a hang-up, since a call that is cut short could lose its lease.
            moving = self._move(source, target, connector, ids, seconds)
            return asyncio.shield(self._cluster.background.start(moving))

        outcome: Outcome = yield Ask(start.backend, begin)
        return outcome

    def _patience(self, called: Server, target: Server, tokens: int) -> float:
        """A call may take as long as the prefill that it saves, after the work ahead of it."""
        backend, timeouts = self._cluster.backend(target.name), self._settings.timeouts
        ahead = self._cluster.fleet_of(called.name).scheduler.backlog(called.name, monotonic())
        saved = backend.full_step * tokens / backend.chunk_size
        # Both calls must end before the target is taken to be silent.
        return min(timeouts.probe + ahead + saved, timeouts.first_token / 3)

    async def _move(
        self,
        source: Server,
        target: Server,
        connector: Connector,
        ids: Sequence[int],
        seconds: tuple[float, float],
    ) -> Outcome:
        export = await self._export(source, connector, ids, seconds[0])
        source.exported(lease := export.lease)
        if not (lease and export.ids):
            if lease:
                self._cluster.leases.free(lease)
            return Outcome.EXPORT_FAILED
        body = self._ids.completion(export.ids) | {"kv_transfer_params": lease.params}
        answer = await self._call(target, Route.COMPLETIONS, body, leg_headers(lease), seconds[1])
        if not isinstance(answer, bytes):
            # A target that is only slow may yet read the KV, and gives the lease back itself.
            if answer is not Fault.TIMEOUT:
                self._cluster.leases.free(lease)
            return Outcome.IMPORT_FAILED
        if self._request.cached_before_slices is None:
            self._request.cached_before_slices = export.cached
        return Outcome.PULLED

    async def _export(
        self, source: Server, connector: Connector, ids: Sequence[int], seconds: float
    ) -> _Export:
        route, headers = Route.COMPLETIONS if ids else Route.RESPONSES, leg_headers()
        leg_id, export = headers["x-request-id"], _Export()
        body = self._ids.completion(ids) if ids else self._request.body.fields | _RESPONSE_EXPORT
        body |= {"ignore_eos": True, "kv_transfer_params": connector.export_params(leg_id)}
        if not ids:
            body["request_id"] = leg_id  # This route ignores the header.
        answer = await self._call(source, route, body, headers, seconds)
        try:
            whole = msgspec.json.decode(answer) if isinstance(answer, bytes) else {}
            answered = whole.get("kv_transfer_params")
            export.lease = connector.lease(source.name, leg_id, answered, hit_limit=bool(whole))
            prompt_tokens, _, cached = form_of(route).counts(whole["usage"])
            export.cached = None if cached is None else token_count(cached)
            ids = ids or whole["input_messages"][0]["tokens"]
            # KV that is imported under other ids would spoil the target's cache.
            export.ids = ids if len(ids) == prompt_tokens else ()
        except MALFORMED:
            pass
        return export

    async def _call(
        self, server: Server, route: Route, body: Json, headers: dict[str, str], seconds: float
    ) -> bytes | Fault | Refusal:
        """It is never sent twice, since a lease is good only once."""
        ended = asyncio.Future[bytes | Fault | Refusal]()

        def end(_: Any, outcome: bytes | Fault | Refusal) -> None:
            if not ended.done():
                ended.set_result(outcome)

        reader = LegReader(end, False, self._settings.limits.event_bytes)
        data, headers = msgspec.json.encode(body), headers | dict(self._trace)
        exchange = server.pool.request("POST", route, data, reader, headers, resend=False)
        self._cluster.leg_opened(server.name)
        try:
            async with patience(seconds):
                return await ended
        except TimeoutError:
            return Fault.TIMEOUT
        finally:
            exchange.close()
            self._cluster.leg_closed(server.name)


def _prefix_length(start: Start, prompt_tokens: int, block: int) -> int:
    """The scheduler's count of the prompt may be an estimate, so its prefix is taken as a share."""
    wanted = start.pull_tokens * prompt_tokens // start.job.prompt_tokens
    # vLLM always computes a prompt's last token, so that one gets a block to itself.
    return min(wanted, prompt_tokens - 1) // block * block + 1


def _connector_between(source: Server, target: Server, model: str) -> Connector | None:
    """Either may have changed since the scheduler chose them."""
    one, other = source.spec, target.spec
    fits = one.exports and other.imports and one.kv_group == other.kv_group
    # One name can be another adapter on each.
    fits = fits and source.weights.get(model) == target.weights.get(model)
    return source.facts.connector if fits and source.up and source is not target else None
