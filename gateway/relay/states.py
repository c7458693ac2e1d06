"""The states of a request, and the table that gives the next one.

An event that a state's row does not list is a bug.
"""

from enum import IntEnum, auto

from gateway.relay import events as e


class State(IntEnum):
    QUEUED = auto()  # for the scheduler to name a backend
    FILLING = auto()  # that backend's prefix cache, by a slice or a pull
    PREPARING = auto()  # checking that the answer so far can go on there
    EXPORTING = auto()
    CHOOSING = auto()  # for the scheduler to name a decoder
    RUNNING = auto()
    CHECKING = auto()  # the running leg's events wait for the reply to a question
    DONE = auto()


OF_A_LEG: tuple[type[e.Event], ...] = (e.ChunkCame, e.WholeCame, e.LegEnded, e.LegFailed)
Row = dict[type[e.Event], State]

_CHANGES: dict[State, Row] = {
    State.QUEUED: {
        e.SliceOrdered: State.FILLING,
        e.PullOrdered: State.FILLING,
        e.Started: State.PREPARING,
    },
    State.FILLING: {e.CacheFilled: State.QUEUED, e.Interrupted: State.QUEUED},
    State.PREPARING: {
        e.ReadyToExport: State.EXPORTING,
        e.ReadyToRun: State.RUNNING,
        e.Interrupted: State.QUEUED,
    },
    State.EXPORTING: {e.Exported: State.CHOOSING, e.Interrupted: State.QUEUED},
    State.CHOOSING: {e.Landed: State.RUNNING},
    State.RUNNING: {
        e.Doubted: State.CHECKING,
        e.ReadyToExport: State.EXPORTING,  # a migration with its KV
        e.Started: State.PREPARING,  # a migration by recompute
        e.Interrupted: State.QUEUED,  # a failover, or a redo for a drain
        e.Paused: State.QUEUED,  # batch work that gives way
    },
    State.CHECKING: {e.Replied: State.RUNNING},
}
_KEEPS: dict[State, tuple[type[e.Event], ...]] = {
    State.FILLING: (e.Replied, e.LegFailed),
    State.PREPARING: (e.WeightsChecked, e.Replied, e.LegFailed),
    State.EXPORTING: OF_A_LEG,
    State.RUNNING: (*OF_A_LEG, e.Replied, e.Evicted),
    State.CHECKING: OF_A_LEG,
}
_KEEP_ANY: tuple[type[e.Event], ...] = (e.HungUp, e.MoveOrdered)
_ENDS: Row = {e.Finished: State.DONE, e.GaveUp: State.DONE}

NEXT: dict[State, Row] = {
    state: changes | dict.fromkeys(_KEEPS.get(state, ()) + _KEEP_ANY, state) | _ENDS
    for state, changes in _CHANGES.items()
}
