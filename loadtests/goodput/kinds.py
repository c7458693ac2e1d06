"""Other kinds of traffic than the suite's streamed chat."""

from contextlib import nullcontext
from dataclasses import replace
from math import inf
from unittest.mock import patch

from gateway.lab.outcomes import attainment
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Adjusted, with_tools
from gateway.scheduling import thresholds
from gateway.scheduling.types import BUILT_IN_CLASSES
from loadtests.goodput.measures import goodput
from loadtests.goodput.rows import Row
from loadtests.goodput.store import kept

OURS = Deployment("taichi")
TOOL_AGENTS = Row("agents with tools 2/50", lambda: synthetic.Agents(tools=True), 4000, 11.8)
# The batch requests that wait or run at all times.
_OUTSTANDING = 400


@kept
def unstreamed_goodput(row, seed):
    def change(request):
        return replace(with_tools(request), streamed=False)

    trial = replace(row, workload=lambda: Adjusted(row.workload(), change)).trial(seed)
    return trial.goodput(OURS, goodput(row, seed, "taichi"))


@kept
def small_sessions_goodput(seed, with_rules):
    """Without the rules for sessions, no context counts as large."""
    with nullcontext() if with_rules else patch.object(thresholds, "LARGE", inf):
        return TOOL_AGENTS.trial(seed).goodput(OURS, TOOL_AGENTS.near)


@kept
def beside_batch_work(row, seed):
    """At half its goodput. Work is counted in the GPU time that it needs at best."""
    trial = row.trial(seed)
    sample, batch = trial.traffic.workload.sample, BUILT_IN_CLASSES["batch"]
    requests = sample(goodput(row, seed, "taichi") / 2, row.count // 4, seed)
    end, profile = requests[-1].at, trial.fleet[0]

    def run(others, outstanding):
        work = [replace(r, slo=batch, at=0.01) for r in sample(1, 3 * row.count, seed + 100)]
        outcomes = trial.simulator(OURS).run(
            [*others, *(work.pop() for _ in range(min(outstanding, row.count)))],
            until=end,
            after=lambda request: [work.pop()] if request.slo.is_batch and work else [],
        )
        done = [o.request for o in outcomes.outcomes if not o.error and o.ended > end / 4]
        shares = [
            sum(profile.least_seconds(r.prompt, r.output) for r in done if r.slo.is_batch == kind)
            / (0.75 * end * len(trial.fleet))
            for kind in (True, False)
        ]
        judged = [o for o in outcomes.outcomes if 0.1 * end < o.arrived < 0.8 * end]
        return *shares, attainment([o for o in judged if not o.request.slo.is_batch])

    (alone, _, _), (_, _, before) = run([], _OUTSTANDING), run(requests, 0)
    batch_share, own_share, after = run(requests, _OUTSTANDING)
    shares = {"batch_alone": alone, "batch": batch_share, "others": own_share}
    return shares | {"attainment_before": before, "attainment": after}
