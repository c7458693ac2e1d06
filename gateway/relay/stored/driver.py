"""Drives a response that its backend keeps, and may go on with after the call has ended."""

import asyncio
from contextlib import suppress
from time import monotonic
from urllib.parse import quote

from gateway.apis.responses.api import RESPONSES, ResponseForm
from gateway.backends.calling import call
from gateway.backends.faults import MALFORMED, Fault
from gateway.backends.legs import Json, Leg, Purpose
from gateway.errors import CLIENT_LEFT
from gateway.relay import commands
from gateway.relay.forwarded.answer import ForwardedAnswer
from gateway.relay.scheduled import SECONDS_PER_TOKEN, ScheduledDriver
from gateway.relay.stored.withheld import Withheld
from gateway.state.responses import Stored

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


class StoredDriver(ScheduledDriver):
    _response_id = ""
    _has_left = False

    @property
    def _answer(self) -> ForwardedAnswer:
        assert isinstance(self._life.answer, ForwardedAnswer)
        return self._life.answer

    def client_left(self) -> None:
        self._has_left = True
        # A background response will run on, and only its id lets us see when it ends.
        if not (self._client.form.is_background and self._leg and not self._response_id):
            super().client_left()

    def _tell(self, news: commands.News) -> None:
        if not isinstance(news, commands.Remember):
            return super()._tell(news)
        self._response_id = news.response_id
        self._remember()
        if (responses := self._services.responses).is_shared:
            self._client = Withheld(self._client, responses.written(news.response_id))
        if self._has_left:
            asyncio.get_running_loop().call_soon(self.client_left)

    def _remember(self) -> None:
        job, form = self._job, self._client.form
        stored = Stored(
            backend=self._server.name,
            tenant=job.spec.tenant,
            model=job.spec.model,
            tokens=job.context,
            hides_ids=isinstance(form, ResponseForm) and form.hides_ids,
            background=form.is_background,
            aborted=self._answer.was_aborted,
        )
        self._services.responses.remember(self._response_id, stored)

    def _ended(self, status: int, end: commands.End) -> None:
        if not (self._answer.runs_on and self._response_id):
            return super()._ended(status, end)
        self._client.end(end.body, end.refusal)
        self._scheduler.reader_changed(self._job, paused=True)
        self._services.cluster.background.start(self._follow(status))

    def _settle(self, status: int) -> None:
        super()._settle(status)
        if self._response_id and (status == 200 or self._answer.was_aborted):
            self._remember()

    async def _follow(self, status: int) -> None:
        """Until a background response ends, it is booked, and counts against its tenant."""
        try:
            response, job = await self._wait_for_end(), self._job
            with suppress(*MALFORMED):
                prompt, output, _ = self._client.form.counts(response["usage"])
                self._answer.counts = prompt, output
                self._scheduler.tokens_came(job, max((output or 0) - job.generated, 0), monotonic())
            if response.get("status") not in ("completed", "incomplete"):
                was_cancelled = response.get("status") == "cancelled"
                status = CLIENT_LEFT if was_cancelled else Fault.LOST.refusal().status
        finally:
            self._settle(status)

    async def _wait_for_end(self) -> Json:
        """The response as it ended. Empty if it has gone, or has run for too long."""
        path = f"{RESPONSES.path}/{quote(self._response_id, safe='')}"
        server, pause, began = self._server, _FIRST_PAUSE, monotonic()
        while server.up:
            longest = SECONDS_PER_TOKEN * self._request.longest_answer(bool(server.load.running))
            if monotonic() - began > self._services.settings.timeouts.first_token + longest:
                break
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            reply = await call(server.client, Leg(Purpose.QUESTION, path, method="GET"))
            response = reply.json()
            if reply.status == 404 or (response and not self._client.form.is_running(response)):
                return response
        return {}
