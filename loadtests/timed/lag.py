"""Reads from servers' logs of their steps whether this machine kept up with their GPUs."""

import json
from dataclasses import dataclass
from pathlib import Path

from gateway.lab.outcomes import percentile

# The share of its working time for which a GPU may wait for its host.
MOST_LAG = 0.02


@dataclass(frozen=True)
class Lag:
    # Of the server that lagged most.
    share: float
    # How long after a step's end its engine had the output, in real seconds.
    late_p99: float
    wrong_kv: int

    @property
    def void(self):
        """Why the run's figures do not count, if they do not."""
        if self.wrong_kv:
            return f"{self.wrong_kv} sequences began from wrong KV"
        if self.share > MOST_LAG:
            lag = f"a server lagged by {self.share:.1%}, and {MOST_LAG:.0%} is allowed"
            return f"{lag}; use a quieter machine, or a larger --dilation"
        return None

    def figures(self):
        return {
            "lag, % of the worst server's time": round(100 * self.share, 2),
            "steps' lateness p99, real ms": round(1000 * self.late_p99, 1),
        }


def read_lag(folders, since=0.0):
    """`since` is a time on the monotonic clock, which all processes share."""
    shares, lateness, wrong_kv = [0.0], [], 0
    for folder in folders:
        # What follows the last newline is still being written.
        *lines, _ = Path(folder, "steps.jsonl").read_text().split("\n")
        records = [record for record in map(json.loads, lines) if record["launched"] >= since]
        wrong_kv += sum(len(record.get("wrong_kv", ())) for record in records)
        if steps := [record for record in records if "end" in record]:
            lag = sum(step["lag"] for step in steps)
            shares.append(lag / (lag + sum(step["end"] - step["start"] for step in steps)))
            lateness += [step["seen"] - step["end"] for step in steps]
    return Lag(max(shares), percentile(lateness, 0.99) or 0.0, wrong_kv)
