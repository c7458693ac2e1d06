"""Fleets and traffic on which a baseline with a small chunk size does best against us."""

from dataclasses import replace

from gateway.lab.hardware.profile import A100
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.tuning import climb
from gateway.lab.workloads.synthetic import long_prompts
from loadtests.goodput.rows import Row, rows
from loadtests.goodput.store import kept

# The best kind of baseline for each, where the search for its settings starts.
RIVALS = {
    "scarce KV": Deployment("predicted-latency", 192, knob=-0.1),
    "very long prompts": Deployment("taichi-in-engine", 96, 3),
    "a slow link": Deployment("predicted-latency", 448, knob=-0.1),
    "unequal GPUs": Deployment("taichi-in-engine", 96, 2),
}


def hard_rows(traces):
    usual = {row.name: row for row in rows(traces)}

    def on(name, like, near, *fleet):
        return replace(usual[like], name=name, count=usual[like].count // 2, near=near, fleet=fleet)

    return [
        on("scarce KV", "summaries 6/50", 1.9, *[replace(A100, kv_tokens=80_000)] * 4),
        Row("very long prompts", long_prompts, 200, 0.08, short_cuts=True),
        on("a slow link", "Azure code 3/80", 10.5, *[replace(A100, link_gb_per_s=25 / 8)] * 4),
        on("unequal GPUs", "Azure conv 5/35", 10, A100, A100, *[A100.slowed(1.5)] * 2),
    ]


@kept
def against_its_rival(row, seed):
    """The rival is tuned on this very seed, which favours it."""
    trial = row.trial(seed)
    ours = trial.goodput(Deployment("taichi"), row.near, 0.02)
    return {"ours": ours, "theirs": climb(trial, RIVALS[row.name], ours * 1.05)[1]}
