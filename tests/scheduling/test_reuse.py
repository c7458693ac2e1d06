"""A connector must not cost cache hits, even where no session is recognised."""

import pytest

from gateway.scheduling.types import Role, Slo
from tests.scheduling.fleet import Fleet

SLO = Slo("agent", 10.0, 0.05)


@pytest.mark.parametrize(("reused", "hands_off"), [(0, True), (2000, True), (29_000, False)])
def test_a_large_context_is_pinned_while_large_prefixes_are_found_cached(reused, hands_off):
    fleet = Fleet(Role.PREFILL, Role.DECODE, kv=400_000, decode_share=0.5)
    for turn in range(6):
        # Each rewrites the end of the one before, so none is known as a later turn.
        tokens, now = reused + 1000, 20.0 * turn
        marks = [(n, n) for n in range(1000, reused + 1, 1000)] + [(-1 - turn, tokens)]
        job = fleet.arrive(now, tokens, SLO, prefix=marks, can_hand_off=False)
        assert fleet.started(now) == [job] and not job.turn.is_later
        fleet.scheduler.tokens_came(job, 1, now + tokens / 10_000)
        fleet.scheduler.finished(job, now + 5, completed=True)
    fleet.arrive(200, 30_000, SLO, prefix=[(-99, 30_000)])
    assert [start.hand_off for start in fleet.decide(200)] == [hands_off]
