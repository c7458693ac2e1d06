"""Serves /v1/responses, /v1/messages and /v1/embeddings, and every route on other engines.

Until its first token it can start again anywhere. After that it can go on only from its text.
"""

import msgspec

from gateway.backends.connectors.base import Connector
from gateway.prompts.body import CHUNKED, Route
from gateway.relay.answer import Answer, Check, Json, LegFailed, leg_headers
from gateway.relay.commands import Ask, CountPrompt, CountTokens, OpenLeg, Remember, Send
from gateway.relay.faults import Fault, token_count
from gateway.relay.forms import Form
from gateway.relay.forwarded.prefill import Prefill
from gateway.relay.forwarded.replay import Replay
from gateway.relay.request import Request

# Events before the first token wait for it, up to this many.
_MOST_HELD = 64

_encode = msgspec.json.encode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ForwardedAnswer(Answer):
    def __init__(self, request: Request, form: Form) -> None:
        super().__init__()
        self._request, self._form, body = request, form, request.body
        self._wants_usage = bool(body.stream_options.get("include_usage"))
        self._asks_usage = (
            body.streamed and body.route in CHUNKED and request.dialect.takes_stream_options
        )
        # A background response's id is needed at once, and it must not be started twice.
        self._holds = not (body.route is Route.RESPONSES and body.get("background"))
        self._has_one_choice = body.choices == 1 and not isinstance(body.get("prompt"), list)
        self._export: tuple[Connector, str, str] | None = None
        self.restart()

    def restart(self) -> None:
        self.why_uncut = self._request.rules.why_uncut
        self._replay: Replay | Prefill | None = None if self.why_uncut else Replay(self._request)
        self._replay = Prefill(self._request) if self._request.may_prefill else self._replay
        self._held: list[tuple[Json, bytes]] = []
        self._whole: bytes | None = None
        self.finished = self._told_id = False
        self.token_events = self._tokens = 0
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
        self.exported, changes = False, Json()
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
            changes["stream_options"] = body.stream_options | {"include_usage": True}
        data = body.encoded(**changes)
        return OpenLeg(backend, body.route, data, body.streamed, headers, False, bool(lease))

    def take(self, chunk: Json, data: bytes) -> None:
        reading = self._form.read(chunk)
        if reading.failed:
            raise LegFailed(self._form.cause(chunk))
        self.lease = None  # The decoder has it now, and gives it back itself if it must.
        if self._replay and self._replay.leg_body:
            for event in self._replay.rewrite(chunk):
                self._pass(event)
        else:
            self._pass(chunk, data)
        # An empty answer has a token too: the one that ends it.
        if reading.is_token or (reading.finishes and not self._tokens):
            self.token_events += 1
            tokens = 1 + round((self.token_events - 1) * self._request.tokens_per_event)
            self.commands.append(CountTokens(tokens - self._tokens))
            self._tokens = tokens
        self.finished, self.over = self.finished or reading.finishes, reading.is_last
        if self._tokens or not self._holds or len(self._held) >= _MOST_HELD or self.started:
            self._flush()

    def take_whole(self, data: bytes) -> None:
        # A batch of embeddings is too large to decode for the sake of its usage.
        fields = _decode_fields(data)
        whole = {name: msgspec.json.decode(raw) for name, raw in fields.items() if name != "data"}
        if self._form.read(whole).failed or not fields:
            raise LegFailed(self._form.cause(whole))
        if self._export:
            return self._take_export(whole, *self._export)
        changed = self._note(whole) or self._form.translates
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
        yield from ()
        return self.why_uncut or (
            None if self.started and not self.finished else "it is not running"
        )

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

    def _pass(self, event: Json, data: bytes = b"") -> None:
        """With no `data`, the event is written anew."""
        if self._note(event) or not data:
            data = _encode(event)
        if not (self._asks_usage and not self._wants_usage and event.get("choices") == []):
            self._held.append((event, data))
            if self._replay:
                self._replay.note(event)
                self.why_uncut = self.why_uncut or self._replay.why_not

    def _flush(self) -> None:
        if self._held:
            events = b"".join([self._form.frame(event, data) for event, data in self._held])
            self.started = self.sent = True
            self.commands.append(Send(events))
            self._held.clear()
