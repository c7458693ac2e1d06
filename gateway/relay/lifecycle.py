"""The life of every request: events in, commands out. It does no I/O.

`states` gives the state that an event leads to. The event's step then runs, and may return a
further event, which is its outcome.

A hand-off exports straight after the prefill. A migration first cuts the running leg. A failover,
or a migration by recompute, has no export and no lease.
"""

from collections.abc import Callable
from typing import Any

from gateway.backends.dialects.base import Facts
from gateway.backends.faults import MALFORMED, Fault, LegError
from gateway.backends.legs import Asking, Purpose, Reply
from gateway.errors import Refusal
from gateway.relay import cache_fills, commands, events
from gateway.relay.answer import Answer, Shortcut
from gateway.relay.events import Event
from gateway.relay.request import RelayRequest
from gateway.relay.resume.base import Check
from gateway.relay.resume.redo import Redo
from gateway.relay.states import NEXT, OF_A_LEG, State

Outcome = Event | None
_FAILURES = (LegError, Refusal, *MALFORMED)


class Lifecycle:
    def __init__(
        self,
        answer: Answer,
        facts_of: Callable[[str], Facts],
        request: RelayRequest | None = None,
    ) -> None:
        """A route that passes through has no `request`."""
        self.state, self.answer, self._request = State.QUEUED, answer, request
        self.client_left = False
        # Why its last move was declined. A later one may yet be made.
        self.why_not_moved: str | None = None
        self._facts_of, self._emit = facts_of, answer.commands.append
        self._backend = ""
        self._leg_is_open = self._hands_off = self._is_moving = False
        # A drain has found that its redo would be a replay.
        self._must_stay = False
        # The steps that are under way, and whether they wait for a chunk rather than a reply.
        self._check: Check[Outcome] | None = None
        self._check_awaits_chunk = False
        # The running leg's events that came while it was being checked.
        self._waiting: list[Event] = []

    def handle(self, event: Outcome) -> list[commands.Command]:
        while event is not None:
            kind = type(event)
            try:
                self.state = NEXT[self.state][kind]
            except KeyError:
                raise RuntimeError(f"{kind.__name__} cannot come while {self.state.name}") from None
            if self.state is State.CHECKING and kind in OF_A_LEG:
                self._waiting.append(event)
                break
            event = _STEPS[kind](self, event)
            if event is None and self._waiting and self.state is State.RUNNING:
                event = self._waiting.pop(0)
        due = self.answer.commands.copy()
        self.answer.commands.clear()
        return due

    def shortcut(self) -> Shortcut | None:
        """The way past all this for a token in mid-leg. It is good until the next event."""
        is_steady, commit = self.state is State.RUNNING and not self._check, self.answer.commit
        in_mid_answer = commit.has_begun and not commit.is_final
        return self.answer.shortcut() if is_steady and in_mid_answer else None

    # Before a leg

    def _fill_cache(self, order: events.SliceOrdered | events.PullOrdered) -> Outcome:
        def fill(request: RelayRequest) -> Check[Outcome]:
            if isinstance(order, events.SliceOrdered):
                return events.CacheFilled(
                    (yield from cache_fills.prefill_slice(request, order.end))
                )
            hand_off, connector = self.answer.hand_off, self._facts_of(order.source).connector
            news = yield from cache_fills.pull(request, order, hand_off, connector)
            return events.CacheFilled(news)

        assert self._request
        self._backend = order.backend
        return self._run(fill(self._request))

    def _cache_filled(self, filled: events.CacheFilled) -> None:
        self.answer.hand_off.give_back()
        self._emit(filled.news)

    def _start(self, started: events.Started) -> Outcome:
        self._backend, self._hands_off = started.backend, started.hand_off
        self.answer.hand_off.keeps_first_token = started.keeps_first_token
        if not self.answer.commit.has_begun:
            return self._ready()
        self._emit(commands.CheckWeights(started.backend))
        return None

    def _resume(self, weights: events.WeightsChecked) -> Outcome:
        def check(answer: Answer) -> Check[Outcome]:
            checked = None
            while answer.way is not checked and not answer.way.why_not:
                checked = answer.way  # One that fails its check leaves the next.
                if fault := (yield from checked.check_backend()):
                    return events.LegFailed(fault)
            if answer.way.why_not:
                if answer.commit.is_sent:
                    return events.LegFailed(Fault.LOST)
                answer.restart()
            self._emit(commands.Rewind(answer.way.kept_tokens))
            return self._ready()

        if not weights.are_the_same:
            return events.LegFailed(Fault.LOST)
        return self._run(check(self.answer))

    def _ready(self) -> Event:
        exports = self._hands_off and self._facts_of(self._backend).connector
        return events.ReadyToExport() if exports else events.ReadyToRun()

    def _land(self, landed: events.Landed) -> Outcome:
        if landed.backend == self._backend:
            self.answer.hand_off.give_back()
        self._backend = landed.backend
        return self._open_leg(landed)

    def _open_leg(self, _: Event) -> Outcome:
        exporter = (
            self._facts_of(self._backend).connector if self.state is State.EXPORTING else None
        )
        if (leg := self.answer.leg(self._backend, exporter)) is None:
            return events.Finished()
        self._leg_is_open = True
        self._emit(leg)
        return None

    # A leg's events

    def _take_chunk(self, came: events.ChunkCame) -> Outcome:
        try:
            asking = self.answer.take(came.chunk, came.data)
        except _FAILURES as error:
            return _failure(error)
        if asking:
            self._drop_move()
            return self._run(_then(asking, self._after_chunk))
        return self._after_chunk()

    def _after_chunk(self) -> Outcome:
        if self.answer.is_over:
            self._close_leg(ended=not self.answer.stopped_here)
            return events.Finished()
        return self._advance(None) if self._check_awaits_chunk else None

    def _take_whole(self, came: events.WholeCame) -> Outcome:
        try:
            asking = self.answer.take_whole(came.data)
        except _FAILURES as error:
            return _failure(error)
        return self._run(_then(asking, events.LegEnded)) if asking else events.LegEnded()

    def _end_leg(self, _: Event) -> Event:
        exports = self.state is State.EXPORTING
        if not (self.answer.hand_off.has_exported if exports else self.answer.commit.is_final):
            return events.LegFailed(Fault.LOST)
        self._close_leg(ended=True)
        return self._after_export() if exports else events.Finished()

    def _after_export(self) -> Event:
        answer = self.answer
        if answer.commit.is_final or self.client_left:
            return events.Finished()
        if answer.commit.has_begun and answer.resume.why_not_now():
            return self._retry_or_give_up(Fault.BAD_DATA)
        return events.Exported()

    def _choose_decoder(self, _: Event) -> None:
        self._emit(commands.ChooseDecoder(self.answer.hand_off.lease is not None))

    def _fail(self, failed: events.LegFailed) -> Event:
        answer, cause = self.answer, failed.cause
        self._close_leg(ended=False)
        if self.state is State.EXPORTING and answer.hand_off.has_exported:
            return self._after_export()
        if cause is Fault.TIMEOUT:
            answer.hand_off.leave_to_importer()
        if answer.survives_failure() or self.client_left:
            return events.Finished()
        if isinstance(cause, Fault) or answer.commit.has_begun:
            return self._retry_or_give_up(cause if isinstance(cause, Fault) else Fault.ERROR)
        # On a 404, this backend may just have unloaded the adapter.
        return events.Interrupted(cause) if cause.status == 404 else events.GaveUp(cause)

    def _retry_or_give_up(self, fault: Fault) -> Event:
        if why := self.answer.why_not_elsewhere:
            return events.GaveUp(fault.refusal(f", and this answer cannot go on: {why}"))
        return events.Interrupted(fault)

    def _retry(self, interrupted: events.Interrupted) -> None:
        answer = self.answer
        answer.hand_off.give_back()
        if answer.way.why_not_now() or not answer.commit.has_begun:
            answer.restart()
        self._emit(commands.Retry(interrupted.cause, answer.way.kept_tokens))

    # Moves

    def _move(self, order: events.MoveOrdered) -> Outcome:
        def cut() -> Check[Outcome]:
            self.why_not_moved = yield from self.answer.resume.check_cut()
            if self.why_not_moved:
                self._drop_move()
                return None
            self._close_leg(ended=False)
            self._emit(commands.EndMove(self.answer.resume.kept_tokens))
            if not order.target:
                return events.Paused()
            exports = order.with_kv and self._facts_of(self._backend).connector
            return events.ReadyToExport() if exports else events.Started(order.target)

        if self.state is not State.RUNNING or self._check:
            self._emit(commands.EndMove(None))
            return None
        self._is_moving = True
        return self._run(cut())

    def _evict(self, _: Event) -> Outcome:
        """A replay can differ and end in an error, so a leg that runs is never closed for one."""

        def leave_if_forced(redo: Redo) -> Check[Outcome]:
            self._must_stay = not (yield from redo.would_be_forced())
            return None if self._must_stay else self._leave()

        if not self.answer.commit.is_sent:
            return self._leave()
        if self._check or self._must_stay or not self.answer.redo:
            return None
        return self._run(leave_if_forced(self.answer.redo))

    def _leave(self) -> Outcome:
        if self.answer.commit.is_final or self.answer.why_not_elsewhere:
            return None
        self._close_leg(ended=False)
        return events.Interrupted(None)

    def _drop_move(self) -> None:
        if self._is_moving:
            self._is_moving = False
            self._emit(commands.EndMove(None))

    # Steps that need a backend's replies

    def _run(self, check: Check[Outcome]) -> Outcome:
        self._check = check
        return self._advance(None)

    def _take_reply(self, replied: events.Replied) -> Outcome:
        return self._advance(replied.reply)

    def _advance(self, reply: Reply | None) -> Outcome:
        check, self._check, self._check_awaits_chunk = self._check, None, False
        assert check
        outcome: Outcome = None
        try:
            leg = next(check) if reply is None else check.send(reply)
        except StopIteration as end:
            outcome = end.value
        except _FAILURES as error:
            outcome = _failure(error)
        else:
            self._check, self._check_awaits_chunk = check, leg is None
            if leg and not self.client_left:
                leg.backend = leg.backend or self._backend
                self._emit(leg)
                if self.state is State.RUNNING and leg.purpose is not Purpose.TRIAL:
                    outcome = events.Doubted()
        return events.Finished() if self.client_left else outcome

    # The end

    def _hang_up(self, hung_up: events.HungUp) -> Outcome:
        self.client_left = True
        return None if hung_up.linger and self.answer.hand_off.exporter else events.Finished()

    def _end(self, ending: events.Finished | events.GaveUp) -> None:
        refusal = ending.refusal if isinstance(ending, events.GaveUp) else None
        body = None if refusal or self.client_left else self.answer.close()
        self._close_leg(ended=False)
        self.answer.hand_off.give_back()
        self._emit(commands.End(body, refusal))

    def _close_leg(self, ended: bool) -> None:
        """Whatever waited on that leg is dropped with it."""
        self._check, self._check_awaits_chunk, self._is_moving = None, False, False
        if self._leg_is_open:
            self._leg_is_open, self._waiting = False, []
            self._emit(commands.CloseLeg(ended))


def _failure(error: Exception) -> Event:
    if isinstance(error, Refusal):
        return events.GaveUp(error)  # The answer cannot be given, and no backend is at fault.
    return events.LegFailed(error.cause if isinstance(error, LegError) else Fault.BAD_DATA)


def _then(asking: Asking[None], outcome: Callable[[], Outcome]) -> Check[Outcome]:
    yield from asking
    return outcome()


_STEPS: dict[type[Event], Callable[[Lifecycle, Any], Outcome]] = {
    events.SliceOrdered: Lifecycle._fill_cache,
    events.PullOrdered: Lifecycle._fill_cache,
    events.CacheFilled: Lifecycle._cache_filled,
    events.Started: Lifecycle._start,
    events.WeightsChecked: Lifecycle._resume,
    events.ReadyToExport: Lifecycle._open_leg,
    events.ReadyToRun: Lifecycle._open_leg,
    events.Exported: Lifecycle._choose_decoder,
    events.Landed: Lifecycle._land,
    events.ChunkCame: Lifecycle._take_chunk,
    events.WholeCame: Lifecycle._take_whole,
    events.LegEnded: Lifecycle._end_leg,
    events.LegFailed: Lifecycle._fail,
    events.Interrupted: Lifecycle._retry,
    events.MoveOrdered: Lifecycle._move,
    events.Evicted: Lifecycle._evict,
    events.Paused: lambda life, event: None,
    events.Doubted: lambda life, event: None,
    events.Replied: Lifecycle._take_reply,
    events.HungUp: Lifecycle._hang_up,
    events.Finished: Lifecycle._end,
    events.GaveUp: Lifecycle._end,
}
