"""Runs the gateway with the simulator's split fleet as a policy, which the product does not offer.

So this rival has our relay and our quick hand-off, and differs from us only in its decisions.
"""

from functools import partial

from gateway.cli.main import main
from gateway.lab.simulation.baselines import SplitShortestFirst
from gateway.scheduling.policies import POLICIES

SPLIT = "split-shortest-first"
# A prefiller takes another prompt while it has fewer tokens than this to compute.
BACKLOG = 256

if __name__ == "__main__":
    POLICIES[SPLIT] = partial(SplitShortestFirst, backlog=BACKLOG)
    main()
