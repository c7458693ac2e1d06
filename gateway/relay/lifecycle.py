"""The life of every request, as one table: events in, commands out. It does no I/O.

Every way of moving is the same two steps. An *export* leg asks the backend that has the KV for one
more token and a lease. The next leg *imports* that lease elsewhere, and goes on from there. A
hand-off exports straight after the prefill; a migration first cuts the running leg; a failover, or
a move by recompute, has no export and no lease.

To add a state, give it a row in `TRANSITIONS`, at the end of this file. An event that its state's
row does not list is a bug, and raises.
"""

from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any

from gateway.backends.connectors.base import Connector
from gateway.errors import Refusal
from gateway.relay.answer import Answer, Check, Json, LegFailed
from gateway.relay.commands import (
    Ask,
    ChooseDecoder,
    CloseLeg,
    Command,
    End,
    EndMove,
    EndPull,
    EndSlice,
    FreeLease,
    Retry,
)
from gateway.relay.faults import MALFORMED, Fault


class State(IntEnum):
    QUEUED = auto()  # for the scheduler to name a backend
    PREPARING = auto()  # asking that backend what its leg needs, or for a pull or a slice
    EXPORTING = auto()
    CHOOSING = auto()  # for the scheduler to name a decoder
    RUNNING = auto()
    CHECKING = auto()  # the running leg's events wait for a backend's answer
    DONE = auto()


class Event(IntEnum):
    STARTED = auto()  # backend, hand_off
    SLICE_ORDERED = auto()  # the check that prefills it
    PULL_ORDERED = auto()  # the check that fetches it
    LANDED = auto()  # backend
    MOVE_ORDERED = auto()  # target, with_kv
    CHUNK_CAME = auto()  # chunk, data
    WHOLE_CAME = auto()  # data
    LEG_ENDED = auto()
    LEG_FAILED = auto()  # cause
    ANSWERED = auto()  # result
    HUNG_UP = auto()  # linger
    GAVE_UP = auto()  # refusal


class Lifecycle:
    def __init__(
        self,
        answer: Answer,
        connector_of: Callable[[str], Connector | None],
        ask_if_same_weights: Callable[[str], Ask] | None = None,
    ) -> None:
        self.state, self.answer, self._ask_if_same_weights = (
            State.QUEUED,
            answer,
            ask_if_same_weights,
        )
        self.client_left = False
        # Why its last move was declined. A later one may yet be made.
        self.why_not_moved: str | None = None
        self._connector_of, self._emit = connector_of, answer.commands.append
        self._backend, self._leg_is_open, self._hand_off = "", False, False
        self._move: tuple[str, bool] | None = None
        # The answer's check that is under way, and the method that is given its result.
        self._check: tuple[Check[Any], Callable[[Lifecycle, Any], None]] | None = None
        self._check_awaits_chunk = False
        self._held: list[tuple[Event, tuple[Any, ...]]] = []

    def handle(self, event: Event, *details: Any) -> list[Command]:
        self._dispatch(event, details)
        commands = self.answer.commands.copy()
        self.answer.commands.clear()
        return commands

    def shortcut(self) -> Callable[[bytes], bytes | None] | None:
        """The way past all this for a token in mid-leg. It is good until the next event."""
        is_steady = self.state is State.RUNNING and not self._check
        return self.answer.shortcut() if is_steady else None

    def _dispatch(self, event: Event, details: tuple[Any, ...]) -> None:
        try:
            step = TRANSITIONS[self.state][event]
        except KeyError:
            raise RuntimeError(f"{event.name} cannot come while {self.state.name}") from None
        step(self, *details) if step else self._held.append((event, details))

    # Opening a leg

    def _start(self, backend: str, hand_off: bool) -> None:
        self.state, self._backend, self._hand_off = State.PREPARING, backend, hand_off
        self._run(self._prepare(backend), Lifecycle._prepared)

    def _prepare(self, backend: str) -> Check[Fault | None]:
        ask = self._ask_if_same_weights
        if ask and self.answer.kept_tokens and not (yield ask(backend)):
            return Fault.LOST
        return (yield from self.answer.prepare(backend))

    def _prepared(self, fault: Fault | None) -> None:
        if fault:
            self._fail(fault)
        elif self.answer.over:
            self._complete()
        else:
            self._open_leg(export=self._hand_off)

    def _fill_cache(self, check: Check[EndSlice | EndPull | Fault]) -> None:
        self.state = State.PREPARING
        self._run(check, Lifecycle._cache_filled)

    def _cache_filled(self, outcome: EndSlice | EndPull | Fault) -> None:
        if isinstance(outcome, Fault):
            return self._fail(outcome)
        self.state = State.QUEUED
        self._emit(outcome)

    def _land(self, backend: str) -> None:
        if backend == self._backend:
            self._free_lease()
        self._backend = backend
        self._open_leg(export=False)

    def _open_leg(self, export: bool) -> None:
        leg = self.answer.leg(self._backend, self._connector_of(self._backend) if export else None)
        self.state, self._leg_is_open = State.EXPORTING if leg.exports else State.RUNNING, True
        self._emit(leg)

    # A leg's events

    def _take_chunk(self, chunk: Json, data: bytes) -> None:
        try:
            check = self.answer.take(chunk, data)
        except (LegFailed, *MALFORMED) as error:
            return self._fail(_cause_of(error))
        if check:
            self._drop_move()
            self._run(_caught(check), Lifecycle._chunk_checked)
        elif self.answer.over:
            self._end_early()
        elif self._check_awaits_chunk:
            self._advance_check(None)

    def _chunk_checked(self, cause: Fault | Refusal | None) -> None:
        if cause:
            self._fail(cause)
        else:
            self._end_early() if self.answer.over else self._run_on()

    def _end_early(self) -> None:
        self._close_leg(ended=not self.answer.stopped_here)
        self._complete()

    def _take_whole(self, data: bytes) -> None:
        try:
            check = self.answer.take_whole(data)
        except (LegFailed, *MALFORMED) as error:
            return self._fail(_cause_of(error))
        except (
            Refusal
        ) as refusal:  # Its client's API has no form for it, which is no backend's fault.
            return self._end(None, refusal)
        self._run(_caught(check), Lifecycle._whole_checked) if check else self._end_leg()

    def _whole_checked(self, cause: Fault | Refusal | None) -> None:
        self._fail(cause) if cause else self._end_leg()

    def _end_leg(self) -> None:
        if not (self.answer.exported if self.state is State.EXPORTING else self.answer.finished):
            return self._fail(Fault.LOST)
        self._close_leg(ended=True)
        self._after_export() if self.state is State.EXPORTING else self._complete()

    def _after_export(self) -> None:
        if self.answer.finished or self.client_left:
            self._complete()
        elif self.answer.started and self.answer.why_not_resumable():
            self._retry(Fault.BAD_DATA)
        else:
            self.state = State.CHOOSING
            self._emit(ChooseDecoder(self.answer.lease))

    def _fail(self, cause: Fault | Refusal) -> None:
        self._close_leg(ended=False)
        if self.state is State.EXPORTING and self.answer.exported:
            self._after_export()
        elif self.answer.survives_failure() or self.client_left:
            self._complete()
        elif isinstance(cause, Fault) or self.answer.started:
            self._retry(cause if isinstance(cause, Fault) else Fault.ERROR)
        elif cause.status == 404:  # This backend may just have unloaded the adapter.
            self._retry(cause)
        else:
            self._end(None, cause)

    def _retry(self, cause: Fault | Refusal) -> None:
        self._free_lease()
        why = self.answer.why_not_resumable()
        if why and self.answer.sent and isinstance(cause, Fault):
            return self._end(None, cause.refusal(f", and this answer cannot go on: {why}"))
        if why or not self.answer.started:
            self.answer.restart()
        self.state = State.QUEUED
        self._emit(Retry(cause, self.answer.kept_tokens))

    # Moves

    def _begin_move(self, target: str, with_kv: bool) -> None:
        self._move = target, with_kv
        self._run(self.answer.check_cut(self._backend), Lifecycle._cut_checked)

    def _cut_checked(self, why_not: str | None) -> None:
        self.why_not_moved = why_not
        if why_not or not self._move:
            self._drop_move()
            return self._run_on()
        target, with_kv = self._move
        self._close_leg(ended=False)
        self._emit(EndMove(self.answer.kept_tokens))
        self._open_leg(export=True) if with_kv else self._start(target, hand_off=False)

    def _drop_move(self) -> None:
        if self._move:
            self._move = None
            self._decline_move()

    def _decline_move(self, *_: Any) -> None:
        self._emit(EndMove(None))

    # The answer's checks

    def _run(self, check: Check[Any], then: Callable[["Lifecycle", Any], None]) -> None:
        self._check = check, then
        self._advance_check(None)

    def _advance_check(self, result: Any) -> None:
        assert self._check
        check, then = self._check
        try:
            ask = check.send(result)
        except StopIteration as end:
            self._check, self._check_awaits_chunk = None, False
            return then(self, end.value)
        self._check_awaits_chunk = ask is None
        if ask:
            self.state = State.CHECKING if ask.holds_leg else self.state
            self._emit(ask)

    def _run_on(self, _: None = None) -> None:
        self.state, held, self._held = State.RUNNING, self._held, []
        for event, details in held:
            if self._leg_is_open:
                self._dispatch(event, details)

    # The end

    def _hang_up(self, linger: bool = False) -> None:
        """With `linger`, an export that is about to end is let to, so that its lease is freed."""
        self.client_left = True
        if not (linger and self.state is State.EXPORTING):
            self._end(None, None)

    def _give_up(self, refusal: Refusal) -> None:
        self._end(None, refusal)

    def _complete(self) -> None:
        self._end(None if self.client_left else self.answer.close(), None)

    def _end(self, body: bytes | None, refusal: Refusal | None) -> None:
        self._close_leg(ended=False)
        self._free_lease()
        self.state = State.DONE
        self._emit(End(body, refusal))

    def _close_leg(self, ended: bool) -> None:
        """Whatever waited on that leg is dropped with it."""
        self._move, self._check, self._check_awaits_chunk, self._held = None, None, False, []
        if self._leg_is_open:
            self._leg_is_open = False
            self._emit(CloseLeg(ended))

    def _free_lease(self) -> None:
        if lease := self.answer.lease:
            self.answer.lease = None
            self._emit(FreeLease(lease))


def _cause_of(error: Exception) -> Fault | Refusal:
    return error.cause if isinstance(error, LegFailed) else Fault.BAD_DATA


def _caught(check: Check[None]) -> Check[Fault | Refusal | None]:
    try:
        yield from check
    except (LegFailed, *MALFORMED) as error:
        return _cause_of(error)
    return None


_Row = dict[Event, Callable[..., None] | None]
_ALWAYS: _Row = {
    Event.HUNG_UP: Lifecycle._hang_up,
    Event.GAVE_UP: Lifecycle._give_up,
    Event.MOVE_ORDERED: Lifecycle._decline_move,
}
_ON_A_LEG: _Row = {
    Event.CHUNK_CAME: Lifecycle._take_chunk,
    Event.WHOLE_CAME: Lifecycle._take_whole,
    Event.LEG_ENDED: Lifecycle._end_leg,
    Event.LEG_FAILED: Lifecycle._fail,
}
_ASKING: _Row = {Event.ANSWERED: Lifecycle._advance_check}
# An event whose step is `None` is held until the state is left.
TRANSITIONS: dict[State, _Row] = {
    State.QUEUED: _ALWAYS
    | {Event.STARTED: Lifecycle._start}
    | dict.fromkeys((Event.SLICE_ORDERED, Event.PULL_ORDERED), Lifecycle._fill_cache),
    State.PREPARING: _ALWAYS | _ASKING | {Event.LEG_FAILED: Lifecycle._fail},
    State.EXPORTING: _ALWAYS | _ON_A_LEG,
    State.CHOOSING: _ALWAYS | {Event.LANDED: Lifecycle._land},
    State.RUNNING: _ALWAYS | _ON_A_LEG | _ASKING | {Event.MOVE_ORDERED: Lifecycle._begin_move},
    State.CHECKING: _ALWAYS | _ASKING | dict.fromkeys(_ON_A_LEG),
    State.DONE: {},
}
