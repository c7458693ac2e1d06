"""Takes a request for a backend, from a socket or from anywhere else."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from gateway.api.as_chats import AsChats
from gateway.api.calls import Call
from gateway.api.chains import follow_chain
from gateway.api.isolation import cache_fields
from gateway.api.messages import MessagesRoute
from gateway.api.passthrough import Passthrough
from gateway.api.shared import ApiState
from gateway.api.steps import AdmissionSteps
from gateway.apis import MESSAGES, RESPONSES, SCHEDULED, Api
from gateway.apis.body import Body
from gateway.apis.messages.samples import AS_CHAT as MESSAGE_AS_CHAT
from gateway.apis.responses.samples import AS_CHAT as RESPONSE_AS_CHAT
from gateway.http.sink import Sink
from gateway.tenants.keys import Key
from gateway.tenants.tenant import Tenant

# Until it has been sized, a body takes several times its bytes, so few large ones are let at once.
_LARGE_BYTES, _LARGE_AT_ONCE = 256 * 1024, 8

# Reads a body that has yet to come, telling the call to `hold` each piece.
Upload = Callable[[Call], Awaitable[bytes]]


class Admission:
    def __init__(self, api: ApiState) -> None:
        messages = MessagesRoute(api.services.cluster, MESSAGE_AS_CHAT)
        responses = AsChats(api.services.cluster, RESPONSE_AS_CHAT)
        self._as_chats: dict[Api, AsChats[Any]] = {MESSAGES: messages, RESPONSES: responses}
        self._api, self._passthrough = api, Passthrough(api, messages)
        self._turns_of_the_large = asyncio.Semaphore(_LARGE_AT_ONCE)

    def submit(
        self,
        route: str,
        body: bytes | Upload,
        sink: Sink,
        headers: Mapping[str, str],
        key: Key | None = None,
        target: tuple[str, str] | None = None,
        longest_wait: float | None = None,
    ) -> Awaitable[None]:
        """Ends when the sink has its answer, which may be a refusal.

        With no `key`, the headers give it. `target` is a stored response's method and path.
        `longest_wait` is for a request with a deadline of its own.
        """
        call = Call(self._api, route, headers, sink)
        call.longest_wait = longest_wait
        return call.run(self._admit(call, body, key, target))

    async def _admit(
        self, call: Call, given: bytes | Upload, key: Key | None, target: tuple[str, str] | None
    ) -> None:
        tenant = call.identify(key or self._api.keys.find(call.headers))
        if isinstance(given, bytes):
            call.hold(len(data := given))
        else:
            data = await given(call)
        if target:
            await self._passthrough.to_its_backend(call, tenant, *target)
        elif (api := SCHEDULED.get(call.route)) is None:
            await self._passthrough.to_any_backend(call, tenant, data)
        elif len(data) < _LARGE_BYTES:
            await self._schedule(call, tenant, Body(api, data))
        else:
            async with self._turns_of_the_large:
                call.require_client()
                # Each of these steps takes milliseconds, so the streams get a turn between them.
                await asyncio.sleep(0)
                body = Body(api, data)
                await asyncio.sleep(0)
                await self._schedule(call, tenant, body)

    async def _schedule(self, call: Call, tenant: Tenant, body: Body) -> None:
        api, asked_for, stored = body.api, body.model, None
        call.is_flex = body.get("service_tier") == "flex"
        model = await call.choose_model(tenant, body)
        if api.previous_field and body.get(api.previous_field) is not None:
            stored, model = await follow_chain(self._api, tenant, body, asked_for, model)
            call.goes_to(model)
        if api.passes_through(body):
            return await self._passthrough.post(call, tenant, body, model)
        if route := self._as_chats.get(api):
            # Some engines can keep tenants' caches apart on a chat, and not on this route.
            may_forward = await cache_fields(self._api, api.path, tenant, model) is not None
            if chat := await route.chat_for(body, model, may_forward):
                body, call.responder.form = chat
        await AdmissionSteps(self._api, call, tenant, body, model, stored).run()
