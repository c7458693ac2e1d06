"""The rows of the goodput suite."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean

from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.simulation.trial import Trial
from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Drawn, Recorded, Shifting, Workload, mix
from gateway.lab.workloads.synthetic import slo
from gateway.lab.workloads.traces import read_trace

CONV = "AzureLLMInferenceTrace_conv.csv"
CODE = "AzureLLMInferenceTrace_code.csv"
ARXIV = "arxiv_summarization_stats_llama2_tokenizer_filtered_v2.csv"


read = cache(read_trace)


@dataclass(frozen=True)
class Row:
    name: str
    workload: Callable[[], Workload]
    count: int
    # Where the search for the default policy's goodput starts. It saves runs, and changes no result
    # by more than the search's precision.
    near: float | None = None
    connector: bool = True
    fleet: tuple[Profile, ...] = (A100,) * 4
    short_cuts: bool = False

    @property
    def has_times(self):
        return self.name.endswith(("real times", "shifting"))

    def trial(self, seed):
        traffic = OpenLoop(self.workload(), self.count)
        return Trial(traffic, self.fleet, seed, short_cuts=self.short_cuts)


def rows(traces: Path) -> list[Row]:
    def drawn(file, target):
        table = read(traces / file)
        return Drawn(file, lambda random: replace(random.choice(table), slo=target))

    def recorded(file, target):
        table = [replace(r, slo=target) for r in read(traces / file)]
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

    return [
        Row("chat 3/110", lambda: synthetic.chat(slo("chat", 3, 110)), 10_000, 23.0),
        Row("chat 4/70", lambda: synthetic.chat(slo("chat", 4, 70)), 10_000, 22.0),
        Row("summaries 4/70", lambda: summaries(slo("summaries", 4, 70)), 2000, 2.22),
        Row("summaries 6/50", lambda: summaries(slo("summaries", 6, 50)), 2000, 2.25),
        Row("Azure conv 1/100", conv, 8000, 15.7),
        Row("Azure code 3/80", code, 6000, 11.5),
        Row("arXiv table 1/150", lambda: drawn(ARXIV, slo("arxiv", 1, 150)), 4000, 7.0),
        Row("Azure conv 5/35", lambda: conv(5, 35), 6000, 12.7),
        Row("Azure conv 1/100, real times", lambda: recorded(CONV, slo("c", 1, 100)), 8000, 14.3),
        Row("Azure code 3/80, real times", lambda: recorded(CODE, slo("c", 3, 80)), 4000, 5.2),
        Row("mixed classes", mixed, 4000, 7.0),
        Row("shifting", shifting, 4000, 5.9),
        Row("mixed classes, no connector", mixed, 4000, 5.9, connector=False),
        Row("Azure conv 5/35, no connector", lambda: conv(5, 35), 6000, 11.0, connector=False),
    ]
