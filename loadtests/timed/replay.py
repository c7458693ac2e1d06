"""Sends a timed server the requests of a real GPU's run, and compares the two."""

import json
from pathlib import Path
from statistics import fmean

from gateway.lab.bench.target import Calling
from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads.base import Recorded, Request
from gateway.lab.workloads.synthetic import slo

# The real runs had none. A report needs one.
_SLO = slo("replay", 600, 1000)


class WithMeans(OpenLoop):
    def report(self, outcomes, load):
        means = {name: fmean(getattr(o, name) for o in outcomes) for name in ("ttft", "tpot")}
        return super().report(outcomes, self.workload.natural_rate) | {"mean_s": means}


def real_requests(run):
    """Each is sent when the real engine queued it, which is where its real TTFT begins."""
    records = _records(run)
    start = records[0]["queued_ts"]
    rows = [
        Request(r["input_toks"], r["output_toks"], r["queued_ts"] - start, slo=_SLO)
        for r in records
    ]
    return WithMeans(Recorded("real run", rows, real_times=True), len(rows), recorded=rows)


def beside_the_real_run(run):
    run.bench(calling=Calling(chat=False))
    records, figures = _records(run), {}
    real = {
        "ttft": fmean(r["first_token_ts"] - r["queued_ts"] for r in records),
        "tpot": fmean(
            (r["last_token_ts"] - r["first_token_ts"]) / (r["output_toks"] - 1) for r in records
        ),
    }
    for name, ours in run.report["mean_s"].items():
        label = f"mean {name.upper()}"
        figures |= {f"{label}, ms": 1000 * ours, f"{label} on the GPU, ms": 1000 * real[name]}
        figures[f"{label}'s error, %"] = round(100 * (ours / real[name] - 1), 1)
    return figures


def _records(run):
    (profile,) = run.scenario.fleet.profiles()
    lines = Path(run.needs("measurements"), profile.name, "requests.jsonl").read_text().splitlines()
    return sorted(map(json.loads, lines), key=lambda r: r["queued_ts"])[: run.flags.requests]
