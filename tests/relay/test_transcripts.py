"""Each way of moving, event by event. Read these first."""

from pathlib import Path

from gateway.backends.faults import Fault
from gateway.relay.events import (
    HungUp,
    Landed,
    LegEnded,
    LegFailed,
    MoveOrdered,
    PullOrdered,
    SliceOrdered,
    Started,
    WeightsChecked,
)
from gateway.relay.states import NEXT, State
from tests.support.transcript import reply, token, transcript


def test_a_hand_off():
    on = transcript(prompt=[1, 2], max_tokens=2)
    assert on(Started("a", hand_off=True)) == "export on a: 1 after [1, 2]"
    assert on(token(3, "Once", "length", prompt=[1, 2], lease=True)) == "send Once"
    assert on(LegEnded()) == "CloseLeg; ChooseDecoder"
    assert on(Landed("b")) == "answer on b with the lease: 1 after [1, 2, 3]"
    assert on(token(4, "more", "length", prompt=[1, 2, 3])) == "send more"
    assert on(LegEnded()) == "CloseLeg; send DONE; End"


def test_a_migration():
    on = transcript(prompt=[1, 2], max_tokens=9)
    assert on(Started("a")) == "answer on a: 9 after [1, 2]"
    assert on(token(3, "Once", prompt=[1, 2])) == "send Once"
    assert on(token(4, "")) == ""  # Half a character, after which it cannot be cut.
    assert on(MoveOrdered("b", with_kv=True)) == ""
    assert on(token(5, "é")) == "send é; CloseLeg; EndMove; export on a: 1 after [1, 2, 3, 4, 5]"
    assert on(token(6, "t", "length", prompt=[1, 2, 3, 4, 5], lease=True)) == "send t"
    assert on(LegEnded()) == "CloseLeg; ChooseDecoder"
    assert on(Landed("b")) == "answer on b with the lease: 5 after [1, 2, 3, 4, 5, 6]"


def test_a_failover():
    on = transcript(prompt=[1, 2], max_tokens=9)
    assert on(Started("a")) == "answer on a: 9 after [1, 2]"
    assert on(token(3, "Once", prompt=[1, 2])) == "send Once"
    assert on(token(4, "")) == ""  # Its client has nothing of this one, so it is made again.
    assert on(LegFailed(Fault.LOST)) == "CloseLeg; Retry"
    assert on(Started("b")) == "CheckWeights"
    assert on(WeightsChecked(True)) == "Rewind; answer on b: 8 after [1, 2, 3]"


def test_a_pull():
    on = transcript(prompt=[1, 2, 3, 4, 5], max_tokens=9)
    order = PullOrdered("b", source="a", share=0.5, block_size=2, seconds=(1, 1))
    assert on(order) == "pull-export on a: 1 after [1, 2, 3]"
    exported = reply(usage={"prompt_tokens": 3}, lease=True)
    assert on(exported) == "pull-import on b with the lease: 1 after [1, 2, 3]"
    assert on(reply(choices=[])) == "pulled"
    assert on(Started("b")) == "answer on b: 9 after [1, 2, 3, 4, 5]"


def test_a_client_that_leaves_in_a_pull_leaves_no_lease():
    on = transcript(prompt=[1, 2, 3, 4, 5])
    on(PullOrdered("b", source="a", share=0.5, block_size=2, seconds=(1, 1)))
    assert on(HungUp(linger=True)) == ""
    assert on(reply(usage={"prompt_tokens": 3}, lease=True)) == "FreeLease; End"


def test_a_slice():
    on = transcript(prompt=[1, 2, 3, 4, 5], max_tokens=9)
    assert on(SliceOrdered("a", end=2)) == "slice on a: 1 after [1, 2, 3]"
    assert on(reply(usage={})) == "EndSlice"
    assert on(Started("a")) == "answer on a: 9 after [1, 2, 3, 4, 5]"


def test_the_manuals_diagram_is_the_table():
    arrows = {
        f"{state.name} --> {following.name}: {event.__name__}"
        for state, row in NEXT.items()
        for event, following in row.items()
        if following not in (state, State.DONE)
    }
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert {line.strip() for line in manual.splitlines() if " --> " in line} == arrows
