"""Routes that go to a backend with no queue: tokenizing, pooling, audio, stored responses.

A route that changes a server, or that takes an engine's inner settings, must never be listed here.
"""

import re
from collections.abc import Callable
from functools import partial

from gateway.api.calls import Call
from gateway.api.chains import find_stored
from gateway.api.isolation import keep_cache_apart, keep_ids_apart
from gateway.api.messages import MessagesRoute
from gateway.api.multipart import MultipartBody
from gateway.api.shared import ApiState
from gateway.apis import Api
from gateway.apis.body import Body
from gateway.apis.fields import require_few_parts
from gateway.apis.messages.api import COUNT_TOKENS
from gateway.backends.legs import Leg, Purpose
from gateway.live.catalog import ServedModel
from gateway.prompts.text import prompt_text
from gateway.relay.commands import End
from gateway.relay.direct import DirectDriver
from gateway.relay.forwarded.raw import RawAnswer
from gateway.relay.stored.reading import StoredAnswer
from gateway.tenants.tenant import Tenant

ABOUT_THE_SERVER = ("/version", "/tokenizer_info")
_FREE = ("/tokenize", "/detokenize", COUNT_TOKENS)
_CHARGED_BY_SIZE = ("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score")
_AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")
POSTED = (
    *(*_FREE, *_CHARGED_BY_SIZE, *_AUDIO, "/v2/embed", "/cohere/v2/chat"),
    *("/classify", "/pooling", "/v1/chat/completions/batch"),
    *("/generative_scoring", "/v1/decisions", "/v1/systemone"),
)

_BYTES_PER_TOKEN, _AUDIO_BYTES_PER_TOKEN = 4, 1275
_PRINTABLE = re.compile(rb"[!-~][ -~]*")
# An answer can be too large to decode for the sake of its usage. In a string a quote is escaped.
_USAGE = re.compile(rb'"(?:(prompt|input)|completion|output)_tokens":\s*(\d{1,9})\b')


class Passthrough:
    def __init__(self, api: ApiState, messages: MessagesRoute) -> None:
        self._api, self._cluster, self._messages = api, api.services.cluster, messages

    async def to_any_backend(self, call: Call, tenant: Tenant, data: bytes) -> None:
        if call.route in ABOUT_THE_SERVER:
            model = await call.choose_model(tenant, Body(Api(call.route), b"{}"))
            await call.charge(0)
            leg = Leg(Purpose.ANSWER, call.route, headers=call.trace.headers(), method="GET")
            return self._forward(call, partial(self._least_loaded, model), RawAnswer(leg))
        if not (is_form := call.route in _AUDIO):
            require_few_parts(data)
        body = (
            MultipartBody(call.headers.get("content-type", ""), data)
            if is_form
            else Body(Api(call.route), data)
        )
        return await self.post(call, tenant, body, await call.choose_model(tenant, body))

    async def post(
        self, call: Call, tenant: Tenant, body: Body | MultipartBody, model: ServedModel
    ) -> None:
        await keep_ids_apart(self._api, body, tenant)
        if call.route not in _FREE:
            await keep_cache_apart(self._api, call.route, body, tenant, model)
        tokens = _estimate(call.route, body)
        await call.charge(tokens)
        if (
            call.route == COUNT_TOKENS
            and isinstance(body, Body)
            and (count := await self._messages.count(body, model, tenant.cache))
        ):
            call.responder.end(b'{"input_tokens":%d}' % count, None)
            return call.ended(call.record(200))
        headers = call.trace.headers()
        if isinstance(body, MultipartBody):
            headers = headers | {"content-type": body.content_type}
        leg = Leg(Purpose.ANSWER, call.route, body.encoded(), headers=headers)
        return self._forward(call, partial(self._least_loaded, model), RawAnswer(leg), tokens)

    async def to_its_backend(self, call: Call, tenant: Tenant, method: str, path: str) -> None:
        stored = await find_stored(self._api, re.split("[/?]", path)[3], tenant)
        call.responder.model = stored.model
        # A background response may hold its tenant's last stream, and has to be read or cancelled.
        await call.charge(0, is_stream=False)
        leg = Leg(Purpose.ANSWER, path, headers=call.trace.headers(), method=method)
        answer = StoredAnswer(leg, stored, self._cluster.facts_of(stored.backend).end_tokens)
        return self._forward(
            call, lambda: [*self._cluster.servers.keys() & {stored.backend}], answer
        )

    def _least_loaded(self, model: ServedModel) -> list[str]:
        def load(name: str) -> tuple[bool, int]:
            requests = self._cluster.backend(name).requests + self._cluster.unscheduled_legs[name]
            return self._cluster.servers[name].on_trial, requests

        return sorted(model.fleet.least_loaded(model.name), key=load)

    def _forward(
        self, call: Call, backends: Callable[[], list[str]], answer: RawAnswer, tokens: int = 0
    ) -> None:
        def ended(status: int, end: End, content_type: bytes, metadata: bytes) -> None:
            responder.whole_status = 200 if end.body is None else status
            if _PRINTABLE.fullmatch(content_type):
                responder.whole_type = content_type.decode()
            if end.body is not None and _PRINTABLE.fullmatch(metadata):
                responder.headers["metadata"] = metadata.decode()
            responder.streamed = answer.commit.is_sent
            responder.end(end.body, end.refusal)
            record = call.record(status)
            record.input_tokens = tokens
            if tokens and call.route not in _CHARGED_BY_SIZE:
                prompt, output = _used(answer.ending)
                record.input_tokens = prompt or tokens
                record.output_tokens = output or answer.events
            call.ended(record)

        services, responder = self._api.services, call.responder
        driver = DirectDriver(services, responder.model, backends, answer, responder, ended)
        call.hand_to(driver)
        driver.start()


def _estimate(route: str, body: Body | MultipartBody) -> int:
    if route in _FREE:
        return 0
    if isinstance(body, MultipartBody):
        return max(body.size // _AUDIO_BYTES_PER_TOKEN, 1)
    if route in _CHARGED_BY_SIZE or "messages" not in body.fields:
        return max(body.size // _BYTES_PER_TOKEN, 1)
    text = prompt_text(body)
    return max(text.size // _BYTES_PER_TOKEN + text.media_tokens, 1)


def _used(answer: bytes) -> tuple[int, int]:
    """The prompt's tokens and the answer's, by the last usage in it; 0 for what is not there."""
    start = answer.rfind(b'"usage":')
    found = _USAGE.findall(answer, start, start + 1024) if start >= 0 else []
    counts = {bool(is_prompt): int(count) for is_prompt, count in reversed(found)}
    return counts.get(True, 0), counts.get(False, 0)
