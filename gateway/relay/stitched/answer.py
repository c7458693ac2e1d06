"""Takes each leg's chunks into one answer, and writes the next leg from the token ids so far."""

from collections.abc import Callable

import msgspec

from gateway.backends.connectors.base import Connector
from gateway.relay.answer import Answer, Check, Json, LegFailed
from gateway.relay.commands import CountPrompt, CountTokens, OpenLeg, Rewind, Send
from gateway.relay.faults import FAILED_FINISHES, Fault
from gateway.relay.forms import Form
from gateway.relay.request import Request
from gateway.relay.stitched import cuts
from gateway.relay.stitched.assembly import Assembly
from gateway.relay.stitched.chunks import Chunks, prompt_ids_of
from gateway.relay.stitched.export import Export
from gateway.relay.stitched.legs import build_leg, may_reuse_export
from gateway.relay.stitched.shortcut import Shortcut

_encode = msgspec.json.Encoder().encode


class StitchedAnswer(Answer):
    def __init__(self, request: Request, form: Form) -> None:
        super().__init__()
        self._request, self._form = request, form
        self._export: Export | None = None
        self._is_first_chunk = False
        # The length at which the running leg was cut. That cut needs no second check.
        self._cut_at = -1
        self.restart()

    def restart(self) -> None:
        body = self._request.body
        self._chunks = Chunks(self._request)
        self._assembly = None if body.streamed else Assembly(body.is_chat)
        self._whole: bytes | None = None
        self._told_cached = False
        # What it was made for, and itself.
        self._shortcut: tuple[object, Callable[[bytes], bytes | None]] | None = None
        self._read_state()

    def _read_state(self) -> None:
        chunks = self._chunks
        self.started, self.sent = chunks.started, chunks.started and not self._assembly
        self.finished = chunks.finished or self._whole is not None
        self.over = self.stopped_here = chunks.stopped_here and not self._export
        self.id, self.finish_reasons = chunks.id, chunks.finish_reasons
        self.why_uncut, self.counts = chunks.why_uncut, (chunks.usage.prompt_tokens, None)

    @property
    def kept_tokens(self) -> int:
        return len(self._chunks.progress.output_ids)

    def leg(self, backend: str, exporter: Connector | None) -> OpenLeg:
        request, progress = self._request, self._chunks.progress
        redraw = bool(self._export and self._export.dropped) and may_reuse_export(request, progress)
        self._chunks.begin_leg()
        leg = build_leg(request, progress, backend, exporter, self.lease, redraw)
        self._export = Export(exporter, backend, leg.headers["x-request-id"]) if exporter else None
        self._backend, self._is_first_chunk, self._cut_at, self.exported = backend, True, -1, False
        return leg

    def shortcut(self) -> Callable[[bytes], bytes | None] | None:
        if not (chunks := self._chunks).is_between_plain_tokens:
            return None
        if (around := self._form.plain_token(chunks.progress.kind)) is None:
            return None
        if self._shortcut is None or self._shortcut[0] != (chunks.progress.kind, around):
            take = Shortcut(chunks.envelope, chunks.progress, chunks.usage, *around).take
            self._shortcut = (chunks.progress.kind, around), take
        return self._shortcut[1]

    def take(self, chunk: Json, data: bytes) -> Check[None] | None:
        if self._request.cached_before_slices is not None:
            self._take_back_slices(chunk)
        if self._is_first_chunk:
            self._take_first(chunk)
        choices = chunk.get("choices")
        if not choices:
            self._chunks.note(chunk)
            if not self._told_cached:  # A completion has this count only in its last chunk.
                self._count_prompt()
        elif choices[0].get("finish_reason") in FAILED_FINISHES:
            raise LegFailed(Fault.ABORTED)
        if self._export:
            self._take_export(self._export, chunk)
        elif choices and cuts.may_have_lost_blanks(self._chunks, choices[0]):
            return self._restore_blanks(chunk)
        elif choices and self._chunks.stops_early(choices[0]):
            return self._stop_at_its_token(chunk)
        else:
            self._deliver(chunk)
        return None

    def take_whole(self, data: bytes) -> None:
        body, usage = msgspec.json.decode(data), self._chunks.usage
        if not isinstance(body["choices"], list):
            raise LegFailed(Fault.BAD_DATA)
        if any(choice.get("finish_reason") in FAILED_FINISHES for choice in body["choices"]):
            raise LegFailed(Fault.ABORTED)
        self._take_back_slices(body)
        self._chunks.take_whole(body)
        self.lease, self._whole = None, _encode(self._form.whole(body))
        self._count_prompt()
        self.commands.append(CountTokens(usage.completion_tokens))
        self._read_state()

    def close(self) -> bytes | None:
        if self._whole is not None:
            return self._whole
        if self._assembly:
            self._send(self._chunks.closing_chunks())
            return _encode(self._form.whole(self._assembly.body()))
        self._send(self._chunks.closing_chunks())
        self.commands.append(Send(self._form.closing()))
        return None

    def survives_failure(self) -> bool:
        return self.finished and not self._request.rules.why_pinned

    def why_not_resumable(self) -> str | None:
        why = cuts.why_not_resumable(self._request, self._chunks)
        self._read_state()
        return why

    def check_cut(self, backend: str) -> Check[str | None]:
        why_not = yield from cuts.check_move(self._request, self._chunks, backend)
        self._cut_at = -1 if why_not else self.kept_tokens
        self._read_state()
        return why_not

    def prepare(self, backend: str) -> Check[Fault | None]:
        if self.kept_tokens in (0, self._cut_at):
            return None
        outcome = yield from cuts.check_failover(self._request, self._chunks, backend)
        if isinstance(outcome, str) and not isinstance(outcome, Fault):
            self._chunks.why_uncut = outcome
            if self.sent:
                return Fault.LOST
            self.restart()
            outcome = None
        self.commands.append(Rewind(self.kept_tokens))
        return outcome

    def _take_back_slices(self, chunk: Json) -> None:
        """What our own slices or pull computed was no cache hit, for the client or for its bill."""
        before = self._request.cached_before_slices
        details = before is not None and (chunk.get("usage") or {}).get("prompt_tokens_details")
        if details and (ours := details["cached_tokens"] - before) > 0:
            details["cached_tokens"] = before
            if details.get("created_cache_tokens") is not None:
                details["created_cache_tokens"] += ours

    def _take_first(self, chunk: Json) -> None:
        self._is_first_chunk, chunks = False, self._chunks
        if not chunks.progress.output_ids:
            chunks.note(chunk)
            self._count_prompt()
        elif not chunks.progress.is_given_back(prompt_ids_of(chunk)):
            raise LegFailed(Fault.IDS_IGNORED)  # It is starting the answer again.

    def _count_prompt(self) -> None:
        usage = self._chunks.usage
        cached = None if self._told_cached else usage.cached_tokens
        self._told_cached |= cached is not None
        self.commands.append(CountPrompt(usage.prompt_tokens, cached))

    def _take_export(self, export: Export, chunk: Json) -> None:
        if self.exported or not chunk.get("choices"):
            if self.finished:
                self._chunks.take(chunk)
        elif export.add(chunk):
            self.exported, self.lease = True, export.lease
            for kept in export.usable_chunks(self._request, self._chunks.progress):
                self._deliver(kept)

    def _restore_blanks(self, chunk: Json) -> Check[None]:
        if blanks := (yield from cuts.lost_blanks(self._request, self._chunks, self._backend)):
            self._send(self._chunks.take_blank(blanks))
        self._deliver(chunk)

    def _stop_at_its_token(self, chunk: Json) -> Check[None]:
        yield from cuts.drop_ids_after_stop(self._request, self._chunks, chunk, self._backend)
        self._deliver(chunk)

    def _deliver(self, chunk: Json) -> None:
        usage = self._chunks.usage
        before = usage.in_leg
        chunks = self._chunks.take(chunk)
        if count := usage.in_leg - before:
            self.lease = self.lease if self._export else None  # A token came: the KV was read.
            self.commands.append(CountTokens(count))
        self._send(chunks)
        self._read_state()

    def _send(self, chunks: list[Json]) -> None:
        if self._assembly:
            for chunk in chunks:
                self._assembly.add(chunk)
        elif chunks:
            self.commands.append(Send(b"".join(map(self._form.write, chunks))))
