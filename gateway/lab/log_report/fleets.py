"""Tells a stretch's fleets apart, and finds out what each was made of."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from statistics import median_high
from typing import Any

import numpy

from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.log_report.lines import Fleet, FullLine
from gateway.lab.log_report.minutes import Stretch
from gateway.lab.log_report.speed import fit_speed
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.types import DEFAULT_CHUNK_SIZE

# Past these, a replay is not of what happened.
_WORST_FIT, _LEAST_LOGGED, _MOST_RESIZED, _LEAST_OF_ONE_POLICY = 0.15, 0.85, 0.1, 0.9
_FEWEST_RUNNING = 20


@dataclass(frozen=True)
class Given:
    """What the user says of the backends."""

    profiles: Sequence[Profile] = ()
    chunk_size: int | None = None


@dataclass
class Hardware:
    backends: int
    chunk_size: int
    transfers: bool
    policy: str = "taichi"
    # Its kinds of backend, in the proportions in which it has them. Empty if they are not known.
    profiles: list[Profile] = field(default_factory=list)
    fit_error: float | None = None
    # The same, fitted to each half of the stretch alone, which shows how firm the fit is.
    by_halves: list[list[Profile]] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def by_fleet(lines: Sequence[FullLine]) -> list[list[FullLine]]:
    """Models that share a backend are on one fleet. The one with the most tokens comes first."""
    parents: dict[tuple[str, str], tuple[str, str]] = {}

    def root(node: tuple[str, str]) -> tuple[str, str]:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node], node = parents[parent], parents[parent]
        return node

    scheduled = [line for line in lines if line.slo_class]
    for model, backend in {(line.model, leg) for line in scheduled for leg in line.legs}:
        parents[root(("model", model))] = root(("backend", backend))
    fleets: dict[tuple[str, str], list[FullLine]] = {}
    for line in scheduled:
        if ("model", line.model) in parents:
            fleets.setdefault(root(("model", line.model)), []).append(line)
    found = sorted(fleets.values(), key=_tokens, reverse=True)
    if len(found) == 1:
        # These were refused before their model was known.
        found[0] += [line for line in scheduled if not line.model and not line.legs]
    return found


def hardware_of(lines: Sequence[FullLine], stretch: Stretch, given: Given) -> Hardware:
    records = [line.fleet for line in lines if line.fleet]
    hardware = _as_logged(records) if records else _as_seen(lines, given)
    hardware.chunk_size = given.chunk_size or hardware.chunk_size
    _find_policy(hardware, lines)
    _check_for_other_traffic(hardware, lines, stretch)
    if given.profiles:
        hardware.profiles = list(given.profiles)
    elif speed := fit_speed(lines, stretch.first, stretch.last, hardware.chunk_size):
        sizes = _sizes(hardware, lines, records)
        hardware.profiles = [replace(profile, **sizes) for profile in speed.profiles]
        hardware.fit_error = speed.error
        middle = median_high([line.timestamp for line in lines])
        for start, end in (stretch.first, middle), (middle, stretch.last):
            if half := fit_speed(lines, start, end, hardware.chunk_size):
                hardware.by_halves.append([replace(each, **sizes) for each in half.profiles])
        if speed.error > _WORST_FIT:
            hardware.doubts.append(
                f"the speed that fits the backends best is {speed.error:.0%} off a typical time"
            )
    return hardware


def _tokens(lines: Sequence[FullLine]) -> int:
    return sum([line.input_tokens - line.cached_tokens + line.output_tokens for line in lines])


def _as_logged(records: Sequence[Fleet]) -> Hardware:
    sizes = sorted([record.backends for record in records])
    hardware = Hardware(
        median_high(sizes),
        median_high([record.chunk_size for record in records]),
        median_high([record.transfers for record in records]),
    )
    least, most = sizes[len(sizes) // 10], sizes[-1 - len(sizes) // 10]
    if most - least > _MOST_RESIZED * most:
        hardware.doubts.append(f"the fleet had from {least} to {most} backends in this stretch")
    return hardware


def _as_seen(lines: Sequence[FullLine], given: Given) -> Hardware:
    """Up to 0.2.0, a log says nothing of the fleet but its backends' names."""
    backends = {leg for line in lines for leg in line.legs}
    moved = sum([line.legs[0] != line.legs[-1] for line in lines if line.legs])
    hardware = Hardware(len(backends), DEFAULT_CHUNK_SIZE, transfers=moved > len(lines) / 100)
    hardware.assumed.append("the fleet had only the backends that served in this stretch")
    if not given.chunk_size:
        hardware.assumed.append(f"their chunk size was {DEFAULT_CHUNK_SIZE:,} (see --chunk-size)")
    return hardware


def _find_policy(hardware: Hardware, lines: Sequence[FullLine]) -> None:
    policy, count = Counter([line.policy for line in lines]).most_common(1)[0]
    if count < _LEAST_OF_ONE_POLICY * len(lines):
        hardware.doubts.append("the policy changed in this stretch")
    if policy is None:
        hardware.assumed.append("the policy was taichi")
    elif policy in POLICIES:
        hardware.policy = policy
    else:
        hardware.doubts.append("this release does not have the policy that ran")


def _check_for_other_traffic(
    hardware: Hardware, lines: Sequence[FullLine], stretch: Stretch
) -> None:
    """Load that the logs lack would pass for slow backends, and no replay would show it."""
    running = [(x.ended, x.fleet.requests) for x in lines if x.fleet and x.ended < stretch.last]
    reported, times = sum([count for _, count in running]), [time for time, _ in running]
    sent = numpy.sort([line.timestamp + line.queue_ms / 1000 for line in lines if line.legs])
    ended = numpy.sort([line.ended for line in lines if line.legs])
    logged = int((sent.searchsorted(times) - ended.searchsorted(times)).sum())
    if reported >= _FEWEST_RUNNING and logged < _LEAST_LOGGED * reported:
        hardware.doubts.append(
            f"these logs have only {logged / reported:.0%} of the requests that the backends were "
            "running; name every replica's log"
        )


def _sizes(
    hardware: Hardware, lines: Sequence[FullLine], records: Sequence[Fleet]
) -> dict[str, Any]:
    """Whatever was served did fit."""
    longest = max([line.input_tokens + line.output_tokens for line in lines]) + 1024
    if logged := [record.kv_tokens for record in records if record.kv_tokens]:
        kv_tokens = median_high(logged)
    else:
        kv_tokens = max(A100.kv_tokens, round(1.25 * _most_kv_in_use(lines) / hardware.backends))
        hardware.assumed.append(f"each had {kv_tokens:,} tokens of KV (see --profile)")
    return {
        "kv_tokens": max(kv_tokens, longest),
        "max_model_len": longest,
        "max_sequences": median_high([r.max_sequences for r in records] or [A100.max_sequences]),
    }


def _most_kv_in_use(lines: Sequence[FullLine]) -> float:
    changes = [
        change
        for line in lines
        if line.ttft_ms is not None and (tokens := line.input_tokens + line.output_tokens / 2)
        for change in ((line.timestamp + line.ttft_ms / 1000, tokens), (line.ended, -tokens))
    ]
    return max(accumulate([tokens for _, tokens in sorted(changes)]), default=0.0)
