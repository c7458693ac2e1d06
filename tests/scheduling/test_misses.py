"""What the scheduler counts as a miss."""

import pytest

from gateway.scheduling.job import Job
from gateway.scheduling.spec import JobSpec
from tests.scheduling.fleet import CHOSEN, Fleet


@pytest.mark.parametrize(("left_after", "missed"), [(0.9, False), (1.1, True)])
def test_a_client_that_leaves_after_its_deadline_is_a_miss(left_after, missed):
    fleet, verdicts = Fleet(), []
    fleet.scheduler.view.capacity.judged = lambda job, met: verdicts.append(met)
    fleet.scheduler.finished(fleet.arrive(0, 100), left_after, completed=False)
    assert verdicts == [False] * missed


def test_a_stream_is_late_once_its_next_token_is_past_both_slos():
    stream = Fleet().stream(0, generated=20)
    assert not stream.is_late(1.9) and stream.is_late(2.1)
    stream.paused = True
    assert not stream.is_late(60), "its own client stopped reading"


def test_an_answer_in_one_piece_is_given_the_time_of_a_typical_one():
    fleet = Fleet()
    for _ in range(20):
        earlier = fleet.arrive(0, 10)
        fleet.decide(0)
        fleet.scheduler.tokens_came(earlier, 101, 0)
        fleet.scheduler.finished(earlier, 0, completed=True)
    job = fleet.arrive(0, 100, observed=False)
    assert job.is_late(1.1), "it has not even been sent"
    assert fleet.started(0) == [job]
    assert not job.is_late(5.9) and job.is_late(6.1)


def test_several_choices_do_not_make_an_answer_look_quicker():
    job = Job(0, 0, JobSpec(100, CHOSEN, sequences=4))
    job.generated, job.first_token, job.last_token = 4 * 11, 0, 1
    assert job.tpot == pytest.approx(0.1) and not job.met_slo


def test_a_wait_is_put_down_to_what_held_it_longest_and_not_last():
    job = Job(0, 0, JobSpec(100, CHOSEN))
    for look in range(1, 101):
        job.note_hold("room" if look < 90 else "gate", look / 100)
    assert job.wait.mostly_held_by(1) == "room"
    job.note_hold("gate", 10)
    assert job.wait.mostly_held_by(10) == "queue", "for nine seconds its turn did not come"
