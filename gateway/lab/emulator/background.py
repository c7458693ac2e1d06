"""A `background` response, which runs to its end whether or not anyone is reading it."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import StreamingResponse

from gateway.lab.emulator.core import Core, Generation
from gateway.lab.emulator.params import Rejected
from gateway.lab.emulator.response import Response
from gateway.lab.emulator.responses import Responses

_LOOK_AGAIN = 0.005


class BackgroundRun:
    def __init__(self, core: Core, response: Response, api: Responses) -> None:
        self._core, self._response, self._api = core, response, api
        self._events: list[bytes] = []
        self._call = Generation(response, self._deliver)
        self.queued = api.keep_as_queued()
        core.submit(self._call)

    def cancel(self) -> None:
        if self._response.finished:
            raise Rejected(400, "Cannot cancel a synchronous response.", "response_id")
        self.queued["status"] = "cancelled"
        self._core.cancel(self._call)

    def stream(self) -> StreamingResponse:
        """As vLLM's does, it never ends if the response is cancelled."""

        async def events() -> AsyncIterator[bytes]:
            sent = 0
            while sent < len(self._events) or not self._response.finished:
                news, sent = self._events[sent:], len(self._events)
                for each in news:
                    yield each
                await asyncio.sleep(_LOOK_AGAIN)

        return StreamingResponse(events(), media_type="text/event-stream")

    def _deliver(self, events: list[bytes] | Rejected) -> None:
        if isinstance(events, Rejected):
            return
        self._events += filter(None, map(self._api.events, events))
        if self._response.finished:
            self._core.calls.discard(self._call)
            if not self._response.params.stream:
                self._api.whole(self._response.whole())
