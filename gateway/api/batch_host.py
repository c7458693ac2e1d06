"""Lets batches send requests through this gateway's admission."""

from collections.abc import Awaitable, Callable
from typing import cast

from gateway.api.admission import Admission
from gateway.api.calls import Call
from gateway.api.shared import ApiState
from gateway.config.settings import Limits
from gateway.http.sink import Reader, Sink
from gateway.scheduling.job import Job
from gateway.state.quota import Balance
from gateway.tenants import keys

CLASS = "batch"


class BatchHost:
    def __init__(self, api: ApiState, admission: Admission, is_ready: Callable[[], bool]) -> None:
        self._api, self._admission, self._is_ready = api, admission, is_ready
        self._was_ready = False

    @property
    def limits(self) -> Limits:
        return self._api.services.settings.limits

    @property
    def is_open(self) -> bool:
        self._was_ready = self._was_ready or self._is_ready()
        return self._was_ready and self._api.accepting

    @property
    def knows_every_model(self) -> bool:
        return all(server.facts.models for server in self._api.services.cluster.servers.values())

    @property
    def slots(self) -> int:
        fleets = self._api.services.cluster.fleets.values()
        return sum(fleet.scheduler.slots(fleet.backends) for fleet in fleets)

    def key(self, tenant: str, shown: str | None) -> keys.Key | None:
        key = self._api.keys.shown_as(tenant, shown)
        return key if key and CLASS in (key.tenant.settings.classes or [CLASS]) else None

    async def balance(self, account: str, limits: keys.Limits) -> Balance:
        return await self._api.limiter.balance(account, limits)

    def submit(
        self, route: str, body: bytes, sink: Sink, key: keys.Key, request_id: str, wait: float
    ) -> Awaitable[None]:
        headers = {"x-slo-class": CLASS, "x-request-id": request_id}
        return self._admission.submit(route, body, sink, headers, key, longest_wait=wait)

    def job_of(self, reader: Reader) -> Job | None:
        return cast(Call, reader).held.job
