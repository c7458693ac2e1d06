"""Serves /v1/responses, /v1/messages and /v1/embeddings, and every route on other engines.

Until its first token it can start again anywhere. After that it goes on only by a replay.
"""

from collections.abc import Callable

import msgspec

from gateway.backends.connectors.base import Connector
from gateway.prompts.body import CHUNKED, Route
from gateway.relay.answer import Answer, Check, Json, LegFailed, leg_headers
from gateway.relay.commands import Ask, CountPrompt, CountTokens, OpenLeg, Remember, Send
from gateway.relay.faults import Fault, token_count
from gateway.relay.forms import Form
from gateway.relay.forms.chat import Reading
from gateway.relay.forwarded import endings
from gateway.relay.forwarded.background import RUNNING
from gateway.relay.forwarded.replay import IDS_UNKNOWN, Replay
from gateway.relay.request import Request

# Events before the first token wait for it, up to this many.
_MOST_HELD = 64

_encode = msgspec.json.encode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ForwardedAnswer(Answer):
    def __init__(self, request: Request, form: Form, end_tokens: Callable[[str], set[int]]) -> None:
        """`end_tokens` gives those that are known to end a backend's answers."""
        super().__init__()
        self._end_tokens, self._backend = end_tokens, ""
        self._request, self._form, body = request, form, request.body
        self._wants_usage = bool(body.stream_options.get("include_usage"))
        self._asks_usage = (
            body.streamed and body.route in CHUNKED and request.dialect.takes_stream_options
        )
        # A background response's id is needed at once, and it must not be started twice.
        self._holds = not request.is_background
        self._has_one_choice = body.choices == 1 and not isinstance(body.get("prompt"), list)
        self._export: tuple[Connector, str, str] | None = None
        self.restart()

    def restart(self) -> None:
        self.why_uncut = self._request.rules.why_uncut
        self._replay = None if self.why_uncut else Replay(self._request)
        self._held: list[tuple[Json, bytes]] = []
        self._whole: bytes | None = None
        self.finished = self.runs_on = self.was_aborted = self._told_id = False
        self.token_events = self._tokens = 0
        self.id, self.finish_reasons = None, ()
        self.counts = None, 0 if self._request.body.route is Route.EMBEDDINGS else None
        self._export_id: str | None = None
        self._told_cached = False
        # A decoder counts the KV that it was sent as cached.
        self._prefillers_usage: Json = {}

    @property
    def kept_tokens(self) -> int:
        return self._tokens

    def why_not_resumable(self) -> str | None:
        return self._replay.why_not if self._replay else self.why_uncut

    def prepare(self, backend: str) -> Check[Fault | None]:
        if not (self.started and (replay := self._replay)):
            return None
        if not (yield Ask(backend, replay.resume)):
            return Fault.LOST
        if not replay.leg_body:
            for event in replay.last_events():
                self._pass(event)
            self.over = True
        return None

    def leg(self, backend: str, exporter: Connector | None) -> OpenLeg:
        body, lease, headers = self._request.body, self.lease, leg_headers(self.lease)
        self._export = (exporter, backend, headers["x-request-id"]) if exporter else None
        self.exported, self._backend, changes = False, backend, Json()
        if self._replay and self._replay.leg_body:
            return OpenLeg(backend, self._replay.path, self._replay.leg_body, True, headers)
        if exporter:
            changes = {"stream": False, self._form.limit_field: 1}
            changes |= (
                {"store": False, "stream_options": None} if body.route is Route.RESPONSES else {}
            )
            changes["kv_transfer_params"] = exporter.export_params(headers["x-request-id"])
            return OpenLeg(backend, body.route, body.encoded(**changes), False, headers, True)
        if lease:
            changes["kv_transfer_params"] = lease.params
            if lease.leg_id and body.route is Route.RESPONSES:
                changes["request_id"] = self._export_id  # This route ignores the header.
        if self._asks_usage:
            changes["stream_options"] = options = body.stream_options | {"include_usage": True}
            changes |= self._request.dialect.counting_each_event(options) if self._replay else {}
        if self._request.checks_ending:
            changes[endings.ASKS_FOR_IDS] = True
        data = body.encoded(**changes)
        return OpenLeg(backend, body.route, data, body.streamed, headers, False, bool(lease))

    def take(self, chunk: Json, data: bytes) -> Check[None] | None:
        reading = self._form.read(chunk)
        if reading.failed:
            raise LegFailed(self._form.cause(chunk))
        self.lease = None  # The decoder has it now, and gives it back itself if it must.
        if reading.is_last and self._request.checks_ending:
            return self._if_it_ended(chunk["response"], lambda: self._take(chunk, b"", reading))
        self._take(chunk, data, reading)
        return None

    def _if_it_ended(self, response: Json, take: Callable[[], None]) -> Check[None] | None:
        def take_it() -> None:
            if self._request.hides_ids:
                endings.hide_ids(response)
            take()

        def check(ids: list[int]) -> Check[None]:
            given = self._request.body.get
            if not (yield from endings.has_ended(self._backend, response, ids, known, given)):
                self.runs_on, self.was_aborted = False, True
                raise LegFailed(Fault.ABORTED)
            take_it()

        known = self._end_tokens(self._backend)
        if (ids := endings.doubtful_ids(response, known)) is not None:
            return check(ids)
        take_it()
        return None

    def _take(self, chunk: Json, data: bytes, reading: Reading) -> None:
        in_leg = self._request.dialect.take_count(chunk) if self._replay else None
        if self._replay and self._replay.leg_body:
            for event in self._replay.rewrite(chunk):
                self._pass(event, b"", in_leg)
        else:
            self._pass(chunk, b"" if in_leg else data, in_leg)
        # An empty answer has a token too: the one that ends it.
        if reading.is_token or (reading.finishes and not self._tokens):
            self.token_events += 1
            tokens = 1 + round((self.token_events - 1) * self._request.tokens_per_event)
            self.commands.append(CountTokens(tokens - self._tokens))
            self._tokens = tokens
        self.finished, self.over = self.finished or reading.finishes, reading.is_last
        is_due = self._tokens or not self._holds or len(self._held) >= _MOST_HELD or self.started
        # These say that an item is completed, and only the next event shows whether it was.
        if is_due and not (self._request.checks_ending and chunk["type"].endswith(".done")):
            self._flush()

    def take_whole(self, data: bytes) -> Check[None] | None:
        # A batch of embeddings is too large to decode for the sake of its usage.
        fields = _decode_fields(data)
        whole = {name: msgspec.json.decode(raw) for name, raw in fields.items() if name != "data"}
        if self._form.read(whole).failed or not fields:
            raise LegFailed(self._form.cause(whole))
        if self._export:
            self._take_export(whole, *self._export)
        elif self._request.checks_ending:
            self.lease = None
            return self._if_it_ended(whole, lambda: self._take_whole(whole, b""))
        else:
            self._take_whole(whole, data)
        return None

    def _take_whole(self, whole: Json, data: bytes) -> None:
        changed = self._note(whole) or self._form.translates or not data
        self.lease, self._whole = None, _encode(self._form.whole(whole)) if changed else data
        self.finished = True
        self._count_prompt(None)
        self.commands.append(CountTokens(max(self.counts[1] or 0, 1)))

    def close(self) -> bytes | None:
        if self._whole is None:
            self._flush()
            self.commands.append(Send(self._form.closing()))
        return self._whole

    def survives_failure(self) -> bool:
        return self.finished and self._has_one_choice

    def check_cut(self, backend: str) -> Check[str | None]:
        if self.why_uncut or not self._replay or not self.started or self.finished:
            return self.why_uncut or "it is not running"
        return None if (yield Ask(backend, self._replay.is_exact, True)) else IDS_UNKNOWN

    def _take_export(self, whole: Json, connector: Connector, backend: str, leg_id: str) -> None:
        usage, (field, value) = whole.get("usage") or {}, self._form.at_limit
        self._take_back_pull(usage)
        prompt_tokens, _, cached = self._counts(usage)
        self._prefillers_usage = {k: v for k, v in usage.items() if k in self._form.prompt_usage}
        self._export_id, self.counts, self.exported = whole.get("id"), (prompt_tokens, None), True
        answered = whole.get("kv_transfer_params")
        self.lease = connector.lease(backend, leg_id, answered, whole.get(field) == value)
        self._count_prompt(cached)

    def _note(self, event: Json) -> bool:
        """Learns from an event. Returns whether it had to be changed."""
        holder = self._form.holder(event)
        if self._request.stores and not self._told_id and isinstance(holder.get("id"), str):
            self._told_id = True
            self.commands.append(Remember(holder["id"]))
        self.id = self.id or holder.get("id")
        if reasons := self._form.finish_reasons(event):
            self.finish_reasons = [*self.finish_reasons, *reasons]
        if self._request.is_background and "output" in holder:
            self.runs_on = holder.get("status") in RUNNING
        if not (usage := holder.get("usage")):
            return False
        changed = self._take_back_pull(usage) or bool(self._prefillers_usage)
        prompt_tokens, output, cached = self._counts(usage)
        self.counts = prompt_tokens or self.counts[0], output or self.counts[1]
        usage |= self._prefillers_usage
        # A leg that goes on from the text so far has another prompt.
        if cached is not None and not (self._replay and self._replay.leg_body):
            self._count_prompt(cached)
        return changed

    def _count_prompt(self, cached: int | None) -> None:
        if not self._told_cached:
            self._told_cached = cached is not None
            self.commands.append(CountPrompt(self.counts[0], cached))

    def _take_back_pull(self, usage: Json) -> bool:
        """What the source of a pull computed was no cache hit, for the client or for its bill."""
        before, details = self._request.cached_before_slices, usage.get("input_tokens_details")
        if before is None or not details or details["cached_tokens"] <= before:
            return False
        details["cached_tokens"] = before
        return True

    def _counts(self, usage: Json) -> list[int | None]:
        return [None if count is None else token_count(count) for count in self._form.counts(usage)]

    def _pass(self, event: Json, data: bytes = b"", in_leg: int | None = None) -> None:
        """With no `data`, the event is written anew."""
        if self._note(event) or not data:
            data = _encode(event)
        if not (self._asks_usage and not self._wants_usage and event.get("choices") == []):
            self._held.append((event, data))
            if self._replay:
                self._replay.note(event, in_leg)
                self.why_uncut = self.why_uncut or self._replay.why_not

    def _flush(self) -> None:
        if self._held:
            events = b"".join([self._form.frame(event, data) for event, data in self._held])
            self.started = self.sent = True
            self.commands.append(Send(events))
            self._held.clear()
