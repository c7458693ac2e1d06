"""The rows of the goodput suite."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean

from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.simulation.experiments import Experiment
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Drawn, Recorded, Shifting, Workload, mix
from gateway.lab.workloads.synthetic import slo
from gateway.lab.workloads.traces import read_trace

CONV = "AzureLLMInferenceTrace_conv.csv"
CODE = "AzureLLMInferenceTrace_code.csv"
ARXIV = "arxiv_summarization_stats_llama2_tokenizer_filtered_v2.csv"
MOONCAKE = "mooncake_conversation_trace.jsonl"

# The model's own context. Only Mooncake has longer prompts.
CONTEXT = 32_768
FOUR = (A100,) * 4
VARIANTS = {
    "slow link": (replace(A100, link_gb_per_s=25 / 8),) * 4,
    "scarce KV": (replace(A100, kv_tokens=80_000),) * 4,
    "unequal GPUs": (A100.slowed(1.5),) * 2 + (A100,) * 2,
}

# Where the search for the default policy's goodput starts. It saves runs, and changes no result by
# more than the search's precision.
NEAR = {
    "chat 3/110": 23.0,
    "chat 4/70": 22.0,
    "summaries 4/70": 2.22,
    "summaries 6/50": 2.25,
    "Azure conv 1/100": 15.7,
    "Azure code 3/80": 11.5,
    "arXiv table 1/150": 7.0,
    "Azure conv 5/35": 12.7,
    "Azure conv 1/100, real times": 14.3,
    "Azure code 3/80, real times": 5.2,
    "mixed classes": 7.0,
    "shifting": 5.9,
    "Azure conv 5/35, no connector": 11.0,
    "mixed classes, no connector": 5.9,
}

read = cache(read_trace)


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    workload: Callable[[], Workload]
    fleet: tuple[Profile, ...] = FOUR
    count: int = 8000
    connector: bool = True
    # The row whose tuned settings start this one's search.
    like: str | None = None

    @property
    def near(self):
        return NEAR.get(self.name)

    def experiment(self, seed):
        return Experiment(self.workload(), self.fleet, self.count, seed)


def rows(traces: Path) -> list[Row]:
    def drawn(file, target):
        table = read(traces / file)
        return Drawn(file, lambda random: replace(random.choice(table), slo=target))

    def recorded(file, target):
        table = [replace(r, slo=target) for r in read(traces / file) if r.prompt <= CONTEXT]
        return Recorded(file, table, real_times=True)

    def summaries(target):
        outputs = [r.output for r in read(traces / ARXIV) if r.output <= 1000]
        scale = 201 / fmean(outputs)
        return synthetic.summaries(target, lambda r: max(round(r.choice(outputs) * scale), 2))

    def conv(ttft=1, tpot=100):
        return drawn(CONV, slo(f"conv {ttft}/{tpot}", ttft, tpot))

    def code():
        return drawn(CODE, slo("code", 3, 80))

    def mixed():
        parts = [(0.5, conv()), (0.3, code()), (0.2, summaries(slo("summaries", 10, 50)))]
        return mix("mixed", parts)

    def shifting():
        phases = [conv(), summaries(slo("summaries", 6, 50)), code(), conv(5, 35)]
        return Shifting("shifting", phases, A100)

    def agents(ttft, tpot, tools=False):
        return lambda: synthetic.Agents(slo("agent", ttft, tpot), tools)

    steady = [
        Row("chat 3/110", "steady", lambda: synthetic.chat(slo("chat", 3, 110)), count=10_000),
        Row("chat 4/70", "steady", lambda: synthetic.chat(slo("chat", 4, 70)), count=10_000),
        Row("summaries 4/70", "steady", lambda: summaries(slo("summaries", 4, 70)), count=2000),
        Row("summaries 6/50", "steady", lambda: summaries(slo("summaries", 6, 50)), count=2000),
        Row("Azure conv 1/100", "steady", conv),
        Row("Azure code 3/80", "steady", code, count=6000),
        Row("arXiv table 1/150", "steady", lambda: drawn(ARXIV, slo("arxiv", 1, 150)), count=4000),
        Row("Azure conv 5/35", "steady", lambda: conv(5, 35), count=6000),
    ]
    changing = [
        Row("Azure conv 1/100, real times", "changing", lambda: recorded(CONV, slo("c", 1, 100))),
        Row(
            "Azure code 3/80, real times",
            "changing",
            lambda: recorded(CODE, slo("c", 3, 80)),
            count=4000,
        ),
        Row("mixed classes", "changing", mixed, count=4000),
        Row("shifting", "changing", shifting, count=4000),
    ]
    prefix = [
        Row("agents 1/100", "prefix", agents(1, 100), count=6000),
        Row("agents 2/50", "prefix", agents(2, 50), count=6000),
        Row("agents 3/35", "prefix", agents(3, 35), count=4000),
        Row("Mooncake 10/100", "prefix", lambda: recorded(MOONCAKE, slo("m", 10, 100)), count=1000),
    ]
    variants = [
        replace(row, name=f"{row.name}, {name}", group=name, fleet=fleet, like=row.name)
        for name, fleet in VARIANTS.items()
        for row in steady
    ]
    limits = [
        Row("mixed classes, no connector", "limits", mixed, count=4000, connector=False),
        Row(
            "Azure conv 5/35, no connector",
            "limits",
            lambda: conv(5, 35),
            count=6000,
            connector=False,
        ),
        Row("agents with tools 2/50", "limits", agents(2, 50, tools=True), count=3000),
        Row("prompts of 32-128K, 60/100", "limits", synthetic.long_prompts, count=200),
        Row("long reasoning 3/60, two backends", "limits", synthetic.reasoning, FOUR[:2], 1000),
    ]
    return steady + changing + prefix + variants + limits
