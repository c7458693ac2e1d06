"""What a batch needs of the gateway that runs it."""

from collections.abc import Awaitable
from typing import Protocol

from gateway.config.settings import Limits
from gateway.http.sink import Reader, Sink
from gateway.scheduling.job import Job
from gateway.state.quota import Balance
from gateway.tenants import keys


class Host(Protocol):
    @property
    def limits(self) -> Limits: ...
    @property
    def is_open(self) -> bool:
        """It has found its backends, and is not shutting down."""

    @property
    def knows_every_model(self) -> bool: ...
    @property
    def slots(self) -> int:
        """The sequences that its usable backends can run at once."""

    def key(self, tenant: str, shown: str | None) -> keys.Key | None:
        """`None` if that key may not send batch work now."""

    async def balance(self, account: str, limits: keys.Limits) -> Balance: ...
    def submit(
        self, route: str, body: bytes, sink: Sink, key: keys.Key, request_id: str, wait: float
    ) -> Awaitable[None]:
        """After `wait`, it starts whatever that costs the others."""

    def job_of(self, reader: Reader) -> Job | None: ...
