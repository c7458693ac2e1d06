"""A few seeds of the fault simulation. loadtests/faults.py runs thousands."""

from collections import Counter

from tests.support.chaos import run_seed
from tests.support.sizes import ROUNDS

KINDS = {"whole", "errors", "hung up", "on two sets of weights"}
KINDS |= {"moves", "redos", "hand-offs", "pulls"}
MOST_SEEDS_FOR_A_KIND = 150


def test_every_request_ends_whole_or_in_an_error_and_nothing_is_left():
    """Any change to the scheduler changes which seeds have a rare kind, so it looks further."""
    tally, seed = Counter(), 0
    while (missing := KINDS - set(+tally)) or seed < ROUNDS // 5:
        assert not missing or seed < MOST_SEEDS_FOR_A_KIND, f"no run had any {missing}"
        tally.update(run_seed(seed))
        seed += 1
