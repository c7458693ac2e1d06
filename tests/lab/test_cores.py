import multiprocessing
import os
import threading

import pytest

from gateway.errors import UsageError
from gateway.lab.cores import on_every_core


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("gateway.lab.cores.core_count", lambda: 2)


def test_items_run_side_by_side_in_other_processes():
    both_began = multiprocessing.get_context("fork").Barrier(2)

    def work(_):
        both_began.wait(60)
        return os.getpid()

    found = dict(on_every_core(work, "abcd"))
    assert sorted(found) == list("abcd") and len({*found.values(), os.getpid()}) == 5


def refuse():
    raise UsageError("no room")


@pytest.mark.parametrize(("fail", "cause"), [(refuse, "no room"), (lambda: os._exit(9), "died")])
def test_a_failure_is_told_and_ends_the_other_work(fail, cause):
    with pytest.raises(UsageError, match=cause):
        list(on_every_core(lambda work: work(), [threading.Event().wait, fail]))
    assert not multiprocessing.active_children()
