"""The search for a baseline's best settings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gateway.lab.goodput import GOODPUT_SHARE
from gateway.lab.hardware.profile import Profile
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial

UNTUNED = ("taichi", "stock")
CHUNK_SIZES = (
    64,
    96,
    128,
    160,
    192,
    256,
    320,
    384,
    448,
    544,
    640,
    768,
    1024,
    1536,
    2048,
    4096,
    8192,
)
# The values of each policy's `Deployment.knob`. A search starts from the second.
KNOBS = {
    "aggregated": (0, 1),
    "predicted-latency": (0.1, 1, 5, -0.1, -1),
    "cache-aware": (2, 8, 32),
    "shortest-first": (1, 1024, 256, 4096),
    "split-shortest-first": (1, 1024, 256, 4096),
    "session-admission": (10, 30, 65),
}
# Their decoders take no prompts, so the decoders' chunk size does not matter.
_DISAGGREGATED = ("disaggregated", "split-shortest-first")
SPLIT_POLICIES = (*_DISAGGREGATED, "taichi-paper", "taichi-in-engine")


def starting_point(trial: Trial, policy: str) -> Deployment:
    """A chunk size whose full step just fits the tightest TPOT SLO."""
    if policy in UNTUNED:
        return Deployment(policy)
    requests = trial.traffic.typical(trial.seed)
    profile, tpot = trial.fleet[0], min(r.slo.tpot for r in requests)
    fitting = [c for c in CHUNK_SIZES if profile.step_seconds(c, 32, 0, 50_000) <= tpot]
    chunk = min(fitting[-1] if fitting else 128, 2048)
    knob = KNOBS[policy][1] if policy in KNOBS else 0.0
    if policy not in SPLIT_POLICIES:
        return Deployment(policy, chunk, knob=knob)
    prefill = sum(profile.least_seconds(r.prompt, 0) for r in requests)
    share = prefill / sum(profile.least_seconds(r.prompt, r.output) for r in requests)
    if policy in _DISAGGREGATED:
        chunk = 2048
    else:
        share /= 2  # Its decode-heavy backends prefill too.
    prefillers = min(max(round(share * len(trial.fleet)), 1), len(trial.fleet) - 1)
    return Deployment(policy, chunk, prefillers, knob=knob)


def climb(trial: Trial, start: Deployment, guess: float | None = None) -> tuple[Deployment, float]:
    """Goes from `start` until no neighbouring setting passes at a rate 1.5% higher."""
    best, best_rate = start, trial.goodput(start, guess)
    tried = {start}
    while best_rate < trial.bound:
        target = min(max(best_rate * 1.015, 0.02 * trial.bound), trial.bound)
        for candidate in _neighbours(best, trial.fleet):
            if candidate in tried:
                continue
            tried.add(candidate)
            if trial.score(candidate, target) >= GOODPUT_SHARE:
                best, best_rate = candidate, max(trial.goodput(candidate, target * 1.03), target)
                break
        else:
            break
    return best, best_rate


def best_knob(trial: Trial, start: Deployment, live: float) -> Deployment:
    """The value that serves that many sessions the most turns in SLO, and then the most turns."""
    if start.policy not in KNOBS:
        return start

    def merit(deployment: Deployment) -> tuple[float, float]:
        result = trial.report(deployment, live)
        return result["turns_in_slo_per_s"], result["turns_per_s"]

    return max([replace(start, knob=knob) for knob in KNOBS[start.policy]], key=merit)


def _neighbours(deployment: Deployment, fleet: Sequence[Profile]) -> Iterator[Deployment]:
    backends = len(fleet)
    if deployment.prefillers and fleet[0] != fleet[-1]:
        yield replace(deployment, reverse=not deployment.reverse)
    if deployment.policy == "stock":
        return
    if deployment.policy not in _DISAGGREGATED:
        for chunk in _near(deployment.chunk_size, (-1, 1, -2, 2, -4, 4)):
            yield replace(deployment, chunk_size=chunk)
    for knob in KNOBS.get(deployment.policy, ()):
        yield replace(deployment, knob=knob)
    if deployment.prefillers:
        stride = max(backends // 8, 1)
        for count in (deployment.prefillers + stride, deployment.prefillers - stride):
            if 0 < count < backends:
                yield replace(deployment, prefillers=count)
                if deployment.policy not in _DISAGGREGATED:
                    # The decode-heavy backends' chunk size sets how much prefill is left to them.
                    for chunk in _near(deployment.chunk_size, (-2, 2)):
                        yield replace(deployment, prefillers=count, chunk_size=chunk)
        for chunk in _near(deployment.prefill_chunk_size, (-2, 1)):
            yield replace(deployment, prefill_chunk_size=chunk)


def _near(chunk: int, offsets: Sequence[int]) -> list[int]:
    index = min(range(len(CHUNK_SIZES)), key=lambda i: abs(CHUNK_SIZES[i] - chunk))
    return [CHUNK_SIZES[index + o] for o in offsets if 0 <= index + o < len(CHUNK_SIZES)]
