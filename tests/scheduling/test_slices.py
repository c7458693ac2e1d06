"""A prefill in slices, where no hand-off is possible or a stream has a stall limit."""

from dataclasses import replace

import msgspec
import pytest

from gateway.scheduling.job import Stage
from gateway.scheduling.replicas.mirror import Mirror
from gateway.scheduling.replicas.reports import Report
from gateway.scheduling.types import Role
from tests.scheduling.fleet import CHOSEN, Fleet
from tests.scheduling.sessions import Agents

PATIENT = replace(CHOSEN, ttft=30)
VOICE = replace(PATIENT, stall=0.1)


def after_first_slice(*roles):
    """Each backend has a stream that has banked much, but must not stall."""
    fleet = Fleet(*roles)
    for name in fleet.backends:
        fleet.stream(0, slo=VOICE, on=name, generated=500)
    job = fleet.arrive(0, 4000, PATIENT, can_slice=True)
    (start,) = fleet.decide(0)
    return fleet, job, start


def test_slices_keep_within_a_stall_limit_until_the_rest_fits():
    fleet, job, start = after_first_slice(Role.DECODE, Role.DECODE)
    starts = [start]
    while starts[-1].slice_end:
        now = 0.1 * len(starts)
        fleet.scheduler.sliced(job, None, now)
        assert job.stage is Stage.QUEUED and fleet.scheduler.waiting == 1
        starts += fleet.decide(now)
    assert 4 < len(starts) < 8 and {s.backend for s in starts} == {start.backend}
    assert all(s.predicted_seconds < 0.125 and (s.slice_end or 0) % 64 == 0 for s in starts)


@pytest.mark.parametrize(("exports", "sliced"), [(True, False), (False, True)])
def test_with_no_stall_limit_only_a_prefill_that_cannot_hand_off_is_sliced(exports, sliced):
    fleet = Fleet(Role.DECODE, Role.DECODE)
    for name in fleet.backends:
        fleet.change(name, exports=exports)
        fleet.stream(0, on=name)
    fleet.arrive(0, 4000, PATIENT, can_slice=True)
    assert [bool(start.slice_end) for start in fleet.decide(0)] == [True] * sliced


@pytest.mark.parametrize(("stream", "sliced"), [(CHOSEN, False), (VOICE, True)])
def test_a_later_turn_is_sliced_only_for_a_stall_limit(stream, sliced):
    fleet = Agents()
    fleet.serve(0, 1, 2000)
    fleet.stream(1, slo=stream)
    fleet.turn(1, 1, 6000, can_slice=True)
    assert [bool(start.slice_end) for start in fleet.decide(1)] == [True] * sliced


@pytest.mark.parametrize("cause", ["declined", "evicted"])
def test_the_rest_goes_whole_after_a_slice_that_did_not_work(cause):
    fleet, job, start = after_first_slice()
    fleet.scheduler.sliced(job, 0, 0.1)
    fleet.decide(0.1)
    fleet.scheduler.sliced(job, None if cause == "declined" else 0, 0.2, cause == "declined")
    assert not fleet.decide(0.2)
    assert (job.slicing.tokens == start.slice_end) == (cause == "declined")
    fleet.scheduler.finished(*fleet.backends["a"].decodes, 0.3, completed=True)
    assert [start.slice_end for start in fleet.decide(0.3)] == [None]


@pytest.mark.parametrize("event", ["down", "drained", "removed", "failed"])
def test_it_starts_again_elsewhere_when_its_backend_is_lost(event):
    fleet, job, start = after_first_slice(Role.DECODE, Role.DECODE)
    scheduler, lost = fleet.scheduler, fleet.backends[start.backend]
    if event == "failed":
        scheduler.leg_failed(job, 0, 0.1)
    else:
        scheduler.sliced(job, 0, 0.1)
    scheduler.finished(*lost.decodes, 0.1, completed=True)
    if event == "down":
        fleet.change(lost.name, up=False)
    elif event == "drained":
        scheduler.drain_changed(lost.name, True)
    elif event == "removed":
        scheduler.backend_removed(lost.name)
    (again,) = fleet.decide(0.1)
    assert again.backend != lost.name and again.slice_end in (start.slice_end, None)
    assert not lost.kv_used


def test_its_kv_is_kept_between_slices_until_its_client_leaves():
    fleet, job, _ = after_first_slice()
    fleet.scheduler.sliced(job, 0, 0.1)
    assert fleet.backends["a"].kv_used == 4600
    fleet.scheduler.finished(job, 0.1, completed=False)
    assert fleet.backends["a"].kv_used == 600 and not fleet.scheduler.waiting


def test_another_replica_books_each_slice_and_not_the_whole_prompt():
    fleet, job, start = after_first_slice()
    other = Fleet()
    ours, theirs = Mirror(fleet.scheduler), Mirror(other.scheduler)
    for now in (0.1, 0.2):
        report = msgspec.msgpack.encode(ours.everything(now))
        theirs.heard("peer", msgspec.msgpack.decode(report, type=Report), now)
        assert other.backends["a"].prefill_tokens == fleet.backends["a"].prefill_tokens
        fleet.scheduler.sliced(job, None, now)
        assert fleet.decide(now)[0].slice_end > start.slice_end
