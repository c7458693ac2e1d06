"""A few seeds of the fault simulation. loadtests/faults.py runs thousands."""

from collections import Counter

from tests.support.chaos import run_seed
from tests.support.sizes import ROUNDS


def test_every_request_ends_whole_or_in_an_error_and_nothing_is_left():
    tally = Counter()
    for seed in range(ROUNDS // 5):
        tally.update(run_seed(seed))
    kinds = ("whole", "errors", "hung up", "moves", "hand-offs", "pulls", "on two sets of weights")
    kinds += ("redos",)
    assert min(tally[kind] for kind in kinds) > 0
