"""An answer whose events are passed on as they come: any that is not a chat or completion on vLLM.

Until its first token it can start again anywhere. After that it goes on only from its text.
"""

from collections.abc import Callable

import msgspec

from gateway.apis.form import Form, Reading
from gateway.backends.connectors.base import Connector
from gateway.backends.dialects.base import Facts
from gateway.backends.faults import Fault, LegError
from gateway.backends.legs import Asking, Json, Leg, Purpose
from gateway.relay.answer import Answer
from gateway.relay.commands import CountPrompt, CountTokens, Remember, Send
from gateway.relay.commit_point import CommitPoint
from gateway.relay.request import RelayRequest
from gateway.relay.resume.base import Resume
from gateway.relay.resume.from_text import FromText

# Events before the first token wait for it, up to this many.
_MOST_HELD = 64

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ForwardedAnswer(Answer):
    def __init__(self, request: RelayRequest, form: Form, facts_of: Callable[[str], Facts]) -> None:
        super().__init__()
        self._facts_of, self._backend = facts_of, ""
        self._request, self._form, body = request, form, request.body
        has_options = body.api.has_choices and request.dialect.takes_stream_options
        self._asks_usage = body.streamed and has_options
        self._hides_usage = self._asks_usage and not body.stream_options.get("include_usage")
        self._has_one_choice = body.choices == 1 and not isinstance(body.get("prompt"), list)
        self.restart()

    def restart(self) -> None:
        request, why_not = self._request, self._request.rules.why_uncut
        self.commit = CommitPoint(self._form, self.commands.append)
        self._from_text = None if why_not else FromText(request, self.commit)
        self.resume = self._from_text or Resume(why_not)
        self._whole: bytes | None = None
        # Its backend has stored it as completed, though it had cut it short.
        self.was_aborted = self._told_id = self._told_cached = False
        # Its backend has begun it in the background, and not yet ended it.
        self.runs_on = False
        self.token_events = self._tokens = 0
        self.id, self.finish_reasons = None, ()
        self.counts = None, None if request.body.api.generates else 0
        # A decoder counts the KV that it was sent as cached.
        self._prefillers_usage: Json = {}

    def leg(self, backend: str, exporter: Connector | None) -> Leg | None:
        body, self._backend = self._request.body, backend
        if exporter:
            fields = body.api.for_one_token(body)
            return self.hand_off.leg(Purpose.EXPORT, backend, body.api, fields, exporter)
        if (rest := self.resume.carry_on(body.api, body.fields | self._form.leg_fields())) is None:
            self._hold(self._from_text.last_events() if self._from_text else [])
            return None
        api, fields = rest
        if self._asks_usage:
            fields["stream_options"] = options = body.stream_options | {"include_usage": True}
            fields |= self._request.dialect.counting_each_event(options) if self._from_text else {}
        leg = self.hand_off.leg(Purpose.ANSWER, backend, api, fields, None)
        leg.streamed = body.streamed
        return leg

    def take(self, chunk: Json, data: bytes) -> Asking[None] | None:
        if (reading := self._form.read(chunk)).failed:
            raise LegError(self._form.cause(chunk))
        self.hand_off.leave_to_importer()
        if reading.is_last:
            return self._if_it_ended(chunk, lambda: self._take(chunk, b"", reading))
        self._take(chunk, data, reading)
        return None

    def take_whole(self, data: bytes) -> Asking[None] | None:
        # A batch of embeddings is too large to decode for the sake of its usage.
        fields = _decode_fields(data)
        whole = {name: msgspec.json.decode(raw) for name, raw in fields.items() if name != "data"}
        if self._form.read(whole).failed or not fields:
            raise LegError(self._form.cause(whole))
        if self.hand_off.exporter:
            self._take_export(whole)
            return None
        self.hand_off.leave_to_importer()
        return self._if_it_ended(whole, lambda: self._take_whole(whole, data))

    def close(self) -> bytes | None:
        if self._whole is None:
            self.commit.release()
            self.commands.append(Send(self._form.closing()))
        return self._whole

    def survives_failure(self) -> bool:
        return self.commit.is_final and self._has_one_choice

    def _if_it_ended(self, event: Json, take: Callable[[], None]) -> Asking[None] | None:
        def checked(check: Asking[bool]) -> Asking[None]:
            if not (yield from check):
                self.runs_on, self.was_aborted = False, True
                raise LegError(Fault.ABORTED)
            take()

        if check := self._form.check_ending(event, self._facts_of(self._backend).end_tokens):
            return checked(check)
        take()
        return None

    def _take(self, chunk: Json, data: bytes, reading: Reading) -> None:
        commit = self.commit
        self._hold(self._from_text.take(chunk, data) if self._from_text else [(chunk, data)])
        # An empty answer has a token too: the one that ends it.
        if reading.is_token or (reading.finishes and not self._tokens):
            self.token_events += 1
            tokens = 1 + round((self.token_events - 1) * self._request.tokens_per_event)
            self.commands.append(CountTokens(tokens - self._tokens))
            self._tokens = tokens
        commit.is_final, self.is_over = commit.is_final or reading.finishes, reading.is_last
        # A background response's id is needed at once, and it must not be started twice.
        is_due = self._tokens or self._form.is_background or len(commit.held) >= _MOST_HELD
        if commit.held and (is_due or commit.has_begun) and not reading.is_in_doubt:
            commit.release()
            commit.has_begun = True

    def _take_whole(self, whole: Json, data: bytes) -> None:
        if self._note(whole) or self._form.translates or self._form.leg_fields():
            data = msgspec.json.encode(self._form.whole(whole))
        self._whole, self.commit.is_final = data, True
        self._count_prompt(None)
        self.commands.append(CountTokens(max(self.counts[1] or 0, 1)))

    def _take_export(self, whole: Json) -> None:
        usage = whole.get("usage") or {}
        self.hand_off.export_ended(whole, "length" in self._form.finish_reasons(whole))
        self._form.limit_cached(usage, self._request.cached_before_fills)
        prompt_tokens, _, cached = self._form.counts(usage)
        self._prefillers_usage = {k: v for k, v in usage.items() if k in self._form.prompt_usage}
        self.counts = prompt_tokens, None
        self._count_prompt(cached)

    def _hold(self, events: list[tuple[Json, bytes]]) -> None:
        for event, data in events:
            data = b"" if self._note(event) else data
            if not (self._hides_usage and event.get("choices") == []):
                self.commit.held.append((event, data))

    def _note(self, event: Json) -> bool:
        """Learns from an event. Returns whether it had to be changed."""
        form, holder = self._form, self._form.holder(event)
        if form.is_stored and not self._told_id and isinstance(holder.get("id"), str):
            self._told_id = True
            self.commands.append(Remember(holder["id"]))
        self.id = self.id or holder.get("id")
        if reasons := form.finish_reasons(event):
            self.finish_reasons = [*self.finish_reasons, *reasons]
        if form.is_background and "output" in holder:
            self.runs_on = form.is_running(holder)
        if not (usage := holder.get("usage")):
            return False
        changed = form.limit_cached(usage, self._request.cached_before_fills)
        prompt_tokens, output, cached = self._form.counts(usage)
        self.counts = prompt_tokens or self.counts[0], output or self.counts[1]
        usage |= self._prefillers_usage
        if cached is not None:
            self._count_prompt(cached)
        return changed or bool(self._prefillers_usage)

    def _count_prompt(self, cached: int | None) -> None:
        if not self._told_cached:
            self._told_cached = cached is not None
            self.commands.append(CountPrompt(self.counts[0], cached))
