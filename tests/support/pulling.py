"""Makes any policy order pulls, so that the relay's part is tested apart from the rule for them."""

from unittest.mock import patch

from gateway.scheduling.decisions import Start
from gateway.scheduling.scheduler import Scheduler


def ordering_pulls(choose):
    """`choose` is given each start that may pull, and returns a source and its tokens, or None."""
    decide = Scheduler.decide

    def with_pulls(scheduler, now):
        decisions = decide(scheduler, now)
        for start in decisions:
            if isinstance(start, Start) and start.job.spec.can_pull:
                own = start.pull_from, start.pull_tokens
                start.pull_from, start.pull_tokens = choose(start) or own
        return decisions

    return patch.object(Scheduler, "decide", with_pulls)
