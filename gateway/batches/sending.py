"""Sends a batch's requests through the gateway, as its tenant, until each has a result."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from heapq import heappop, heappush
from secrets import token_hex
from time import monotonic

import msgspec

from gateway.batches.files import Files
from gateway.batches.host import Host
from gateway.batches.inputs import BadInput, Plan, read_lines, read_request
from gateway.batches.objects import StoreError
from gateway.batches.records import Batch, Problem, now
from gateway.batches.results import Results
from gateway.batches.room import MOST_WAITING, Flight, Room, Share, for_batches, longest_wait
from gateway.http.sink import Reader
from gateway.tenants.keys import Key

# For a request that fails on a backend, after the relay's own tries.
MOST_TRIES = 3
_LONGEST_PAUSE = 30.0
_READ_AT_ONCE, _BYTES_AT_ONCE = 128, 2**20
# Nothing tells when a request starts, or when a bucket has refilled.
_LOOK_AGAIN = 0.05
# For a tenant's limit: the size of a token, and of an answer until some have been seen.
_BYTES_PER_TOKEN, _FIRST_GUESS = 4, 1024
# The request is not at fault, so it waits for as long as its window lasts.
_PASSING = frozenset(
    """
    overloaded rate_limit_exceeded queue_timeout no_backend shutting_down state_degraded
    model_not_found
    """.split()
)


class KeyGone(Exception):
    """This replica can no longer run as the batch's key."""


class _Refused(msgspec.Struct):
    code: str | None = None
    message: str = ""


class _Error(msgspec.Struct):
    error: _Refused


class Collected:
    """A sink that keeps the whole answer."""

    was_written = False

    def __init__(self, on_admitted: Callable[[Reader], None]) -> None:
        self.status, self.may_retry, self.data = 0, True, b""
        self.retry_after, self._on_admitted = 0.0, on_admitted
        self._ended = asyncio.Event()

    def is_gone(self) -> bool:
        return False

    def begin(self, status: int, headers: dict[str, str], streamed: bool) -> None:
        self.status, self.may_retry = status, headers.get("x-should-retry") != "false"
        self.retry_after = float(headers.get("retry-after", 0))

    def write(self, data: bytes) -> None:
        self.data += data

    def write_token(self, data: bytes) -> None:
        self.data += data

    def end(self, data: bytes) -> None:
        self.data += data
        self._ended.set()

    async def deliver(self, reader: Reader) -> None:
        self._on_admitted(reader)
        await self._ended.wait()

    @property
    def refusal(self) -> _Refused:
        with suppress(ValueError):
            return msgspec.json.decode(self.data, type=_Error).error
        return _Refused()


class Sender:
    def __init__(
        self, host: Host, room: Room, files: Files, batch: Batch, plan: Plan, results: Results
    ) -> None:
        self._host, self._room, self._files = host, room, files
        self._batch, self._plan, self._results = batch, plan, results
        self._share = Share(room)
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._news = asyncio.Event()
        # How far it is in the plan's order, and the lines that have been read ahead.
        self._next = 0
        self._ahead: deque[tuple[int, bytes]] = deque()
        # When each request that has been refused may be tried again.
        self._again: list[tuple[float, int]] = []
        self._refusals: Counter[int] = Counter()
        self._failures: Counter[int] = Counter()
        self._was_served = bool(results.counts["output"])
        self.held_by: str | None = None

    async def run(self, may_send: Callable[[], bool]) -> None:
        """If it is cancelled, so are its requests."""
        self._room.shares.add(self._share)
        try:
            while self._results.missing:
                if self._failure:
                    raise self._failure
                key = self._host.key(self._batch.tenant, self._batch.key)
                if key is None:
                    raise KeyGone
                if not (may_send() and await self._send_next(key)):
                    self._news.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_LOOK_AGAIN):
                            await self._news.wait()
        finally:
            self._room.shares.discard(self._share)
            for task in self._tasks:
                task.cancel()

    async def _send_next(self, key: Key) -> bool:
        try:
            if not await self._has_one_to_send():
                return False
        except StoreError:
            await asyncio.sleep(1)
            return False
        if not self._room.fits(self._share, size := len(self._ahead[0][1])):
            return False
        answers, usage = self._results.counts["output"], self._results.usage
        flight = Flight(key, size, usage.output // answers if answers else _FIRST_GUESS)
        if not key.accounts:
            self._start(flight)
            await asyncio.sleep(0)  # One admission to each turn of the loop.
            return True
        async with self._room.lock_of(key.tenant.name):
            if is_allowed := await self._room.is_within_limits(key, size // _BYTES_PER_TOKEN):
                await self._start(flight).wait()
        return is_allowed

    async def _has_one_to_send(self) -> bool:
        """While many are waiting to be tried again, no more are sent to join them."""
        plan, source = self._plan, (self._files, self._batch, self._plan)
        if self._ahead and self._refusals[self._ahead[0][0]]:
            return True
        if self._again and self._again[0][0] <= monotonic():
            # Nothing that is refused meanwhile can be due sooner.
            (line,) = await read_lines(*source, [self._again[0][1]])
            self._ahead.appendleft((heappop(self._again)[1], line))
        elif len(self._again) >= MOST_WAITING:
            return False
        elif not self._ahead:
            wanted: list[int] = []
            at, size = self._next, 0
            while at < len(plan.order) and len(wanted) < _READ_AT_ONCE and size < _BYTES_AT_ONCE:
                if not self._results.has[index := plan.order[at]]:
                    wanted.append(index)
                    size += plan.sizes[index]
                at += 1
            self._ahead += zip(wanted, await read_lines(*source, wanted), strict=True)
            self._next = at
        return bool(self._ahead)

    def _start(self, flight: Flight) -> asyncio.Event:
        """The event is set once the request has been charged and queued, or refused."""
        index, line = self._ahead.popleft()
        batch, admitted = self._batch, asyncio.Event()
        request = read_request(line, batch.endpoint)
        custom_id, request_id = request.custom_id, f"{batch.id}-{token_hex(6)}"
        body = msgspec.json.encode(request.fields)
        self._share.add(flight)
        left, window = max(batch.expires_at - now(), 0), batch.expires_at - batch.created_at
        wait = longest_wait(self._share.waiting(), self._results.missing, left, window)

        def on_admitted(reader: Reader) -> None:
            flight.job = self._host.job_of(reader)
            admitted.set()

        async def send() -> None:
            answer, key = Collected(on_admitted), for_batches(flight.key)
            await self._host.submit(batch.endpoint, body, answer, key, request_id, wait)
            if self._share in self._room.shares and not self._is_tried_again(index, answer):
                self._results.add_answer(index, custom_id, request_id, answer.status, answer.data)

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._share.remove(flight)
            admitted.set()
            self._news.set()
            if not task.cancelled() and (error := task.exception()):
                self._failure = error

        task = asyncio.create_task(send())
        self._tasks.add(task)
        task.add_done_callback(ended)
        return admitted

    def _is_tried_again(self, index: int, answer: Collected) -> bool:
        if answer.status == 200:
            self.held_by, self._was_served = None, True
            return False
        refusal = answer.refusal
        if (
            refusal.code == "model_not_found"
            and not self._was_served
            and self._host.knows_every_model
        ):
            line = self._plan.first_line
            raise BadInput(Problem(refusal.code, refusal.message, "body.model", line))
        if not answer.may_retry:
            return False
        if refusal.code in _PASSING:
            self.held_by = refusal.code
        else:
            self._failures[index] += 1
            # To try a quarantined one again could bring down more backends.
            is_final = answer.status < 500 or refusal.code == "request_quarantined"
            if is_final or self._failures[index] >= MOST_TRIES:
                return False
        pause = min(2.0 ** min(self._refusals[index], 10), _LONGEST_PAUSE)
        self._refusals[index] += 1
        heappush(self._again, (monotonic() + max(pause, answer.retry_after), index))
        return True
