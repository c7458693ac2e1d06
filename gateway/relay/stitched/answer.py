"""Takes each leg's chunks into one answer, and writes the next leg from the token ids so far."""

from collections.abc import Callable
from math import inf

import msgspec

from gateway.apis.body import Body
from gateway.apis.form import Form
from gateway.backends.connectors.base import Connector
from gateway.backends.dialects.base import Facts
from gateway.backends.faults import FAILED_FINISHES, Fault, LegError
from gateway.backends.legs import Asking, Json, Leg, Purpose
from gateway.relay.answer import Answer, Shortcut
from gateway.relay.commands import CountPrompt, CountTokens, Repeated, Send
from gateway.relay.commit_point import CommitPoint
from gateway.relay.request import RelayRequest
from gateway.relay.resume.from_ids import FromIds
from gateway.relay.resume.redo import Redo
from gateway.relay.stitched import repairs
from gateway.relay.stitched.assembly import Assembly
from gateway.relay.stitched.chunks import Chunks, prompt_ids_of
from gateway.relay.stitched.export import may_reuse_token, usable_chunks
from gateway.relay.stitched.shortcut import PlainTokens

_encode = msgspec.json.Encoder().encode
_WITH_USAGE = {"include_usage": True, "continuous_usage_stats": True}


class StitchedAnswer(Answer):
    resume: FromIds
    redo: Redo

    def __init__(
        self,
        request: RelayRequest,
        form: Form,
        facts_of: Callable[[str], Facts],
        most_bytes: float = inf,
    ) -> None:
        """`most_bytes` is for an answer that is gathered, since its client wants it whole."""
        super().__init__()
        self._most_bytes = most_bytes
        self._request, self._form, self._facts_of = request, form, facts_of
        # The chunks of the open leg, if that is an export.
        self._export: list[Json] | None = None
        self._is_first_chunk = self._dropped_token = False
        rules = request.rules
        self._may_need_repair = rules.has_tools or rules.stops
        self.restart()

    def restart(self) -> None:
        body = self._request.body
        assembly = None if body.streamed else Assembly(body.is_chat, self._most_bytes)
        self._assembly = assembly
        self.commit = CommitPoint(
            self._form, self.commands.append, assembly.add if assembly else None
        )
        self._chunks = chunks = Chunks(self._request, self.commit, self._form.opens_with_usage)
        self.resume, self.id, self.finish_reasons = chunks.resume, chunks.id, chunks.finish_reasons
        self.redo = chunks.redo
        self._whole: bytes | None = None
        # The tokens that were counted before this leg, and whether it repeats some of them.
        self._counted, self._is_redo = 0, False
        self._told_cached = False
        # What it was made for, and itself.
        self._shortcut: tuple[object, Shortcut] | None = None

    def leg(self, backend: str, exporter: Connector | None) -> Leg:
        request, body, rules = self._request, self._request.body, self._request.rules
        self._chunks.begin_leg(self._facts_of(backend).continuation.fingerprint)
        self._is_redo = self.way is self.redo
        way = self.redo if self._is_redo else self.resume
        api, fields = way.carry_on(body.api, dict(body.fields))
        self._counted = way.kept_tokens
        done, streamed = self.resume.kept_tokens, bool(exporter) or not rules.in_one_piece
        if streamed:
            fields["stream"], fields["stream_options"] = True, _WITH_USAGE
        if rules.has_transcript:
            fields["return_token_ids"] = True
        if rules.stops or exporter:
            fields.pop("stop", None)
        if exporter:
            api.limit_to(fields, 1)
            if body.get("min_tokens"):
                fields["min_tokens"] = int(body.get("min_tokens") > done)
        # A token that has to be dropped is drawn again, or those that are safe would be favoured.
        may_redraw = (exporter or self._dropped_token) and may_reuse_token(request, done)
        if (may_redraw or rules.may_be_replayed) and _has_no_seed(body):
            fields["seed"] = request.spare_seed + (0 if rules.may_be_replayed else done)
        self._export, self._is_first_chunk = [] if exporter else None, True
        self._dropped_token = False
        purpose = Purpose.EXPORT if exporter else Purpose.ANSWER
        leg = self.hand_off.leg(purpose, backend, api, fields, exporter)
        leg.streamed = streamed
        return leg

    def shortcut(self) -> Shortcut | None:
        chunks, kind = self._chunks, self.commit.kind
        if not chunks.is_between_plain_tokens or (around := self._form.plain_token(kind)) is None:
            return None
        if self._shortcut is None or self._shortcut[0] != (kind, around):
            take = PlainTokens(chunks.envelope, self.commit, chunks.usage, *around).take
            self._shortcut = (kind, around), take
        return self._shortcut[1]

    def take(self, chunk: Json, data: bytes) -> Asking[None] | None:
        if (cached := self._request.cached_before_fills) is not None:
            self._form.limit_cached(chunk.get("usage") or {}, cached)
        if self._is_first_chunk:
            self._take_first(chunk)
        choices = chunk.get("choices")
        if not choices:
            self._chunks.note(chunk)
            if not self._told_cached:  # A completion has this count only in its last chunk.
                self._count_prompt()
        elif choices[0].get("finish_reason") in FAILED_FINISHES:
            raise LegError(Fault.ABORTED)
        elif self._is_redo and not self._has_news(choices[0]):
            return None
        if self._export is not None:
            self._take_export(self._export, chunk)
        elif (
            choices
            and self._may_need_repair
            and (repair := repairs.needed(self._request, self._chunks, chunk))
        ):
            return self._deliver_after(repair, chunk)
        else:
            self._deliver(chunk)
        return None

    def take_whole(self, data: bytes) -> None:
        body = msgspec.json.decode(data)
        if not isinstance(body["choices"], list):
            raise LegError(Fault.BAD_DATA)
        if any(choice.get("finish_reason") in FAILED_FINISHES for choice in body["choices"]):
            raise LegError(Fault.ABORTED)
        self._form.limit_cached(body.get("usage") or {}, self._request.cached_before_fills)
        self._chunks.take_whole(body)
        self.hand_off.leave_to_importer()
        self._whole, self.commit.is_final = _encode(self._form.whole(body)), True
        self._count_prompt()
        self.commands.append(CountTokens(self._chunks.usage.completion_tokens))

    def close(self) -> bytes | None:
        if self._whole is not None:
            return self._whole
        self._chunks.close()
        if self._assembly:
            return _encode(self._form.whole(self._assembly.body()))
        self.commands.append(Send(self._form.closing()))
        return None

    def survives_failure(self) -> bool:
        return self.commit.is_final and self._request.rules.has_transcript

    def _take_first(self, chunk: Json) -> None:
        self._is_first_chunk = False
        if not self.commit.ids:
            self._chunks.note(chunk)
            self._count_prompt()
        elif not self.resume.is_given_back(prompt_ids_of(chunk)):
            raise LegError(Fault.IDS_IGNORED)  # It is starting the answer again.

    def _has_news(self, choice: Json) -> bool:
        repeated, has_news = self.redo.take_off(choice)
        self._chunks.usage.count(0, repeated)
        if not has_news:
            self.commands.append(Repeated(self.redo.is_forced))
        return has_news

    def _count_prompt(self) -> None:
        usage = self._chunks.usage
        cached = None if self._told_cached else usage.cached_tokens
        self._told_cached |= cached is not None
        self.counts = usage.prompt_tokens, None
        self.commands.append(CountPrompt(usage.prompt_tokens, cached))

    def _take_export(self, chunks: list[Json], chunk: Json) -> None:
        if not chunk.get("choices") and self.commit.is_final:
            self._chunks.take(chunk)
        if self.hand_off.has_exported or not chunk.get("choices"):
            return
        chunks.append(chunk)
        if finish := chunk["choices"][0].get("finish_reason"):
            self.hand_off.export_ended(chunk, finish == "length")
            kind, lease = self.commit.kind, self.hand_off.lease
            wanted = self.hand_off.keeps_first_token or bool(self.resume.kept_tokens)
            usable = usable_chunks(chunks, self._request, self.resume, kind, lease, wanted)
            self._dropped_token = not usable
            for each in usable:
                self._deliver(each)

    def _deliver_after(self, repair: Asking[None], chunk: Json) -> Asking[None]:
        yield from repair
        self._deliver(chunk)

    def _deliver(self, chunk: Json) -> None:
        chunks, before = self._chunks, max(self._chunks.usage.completion_tokens, self._counted)
        is_due = chunks.take(chunk)
        if count := max(chunks.usage.completion_tokens - before, 0):
            self.commands.append(CountTokens(count))
        if self._export is None:
            self.is_over = self.stopped_here = chunks.stopped_here
            if count:
                self.hand_off.leave_to_importer()
        if is_due:
            self.commit.release()


def _has_no_seed(body: Body) -> bool:
    """And it may need one. To vLLM, -1 is none."""
    return body.get("seed") in (None, -1) and body.get("temperature") != 0
