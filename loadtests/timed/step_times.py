"""How long a step takes: by one of our profiles, or between a GPU's measured kernel timings.

In both, `prefills` are pairs of a chunk's tokens and the tokens before it, `contexts` are the
lengths of the decoding sequences, and `drafts` counts their draft tokens.
"""

import csv
from bisect import bisect_left
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gateway.lab.hardware.profile import Profile

# Kernel timings leave out the all-reduces between GPUs. The profile has their time for a token.
# This is their time for a step, which is fitted to the one real run that has two GPUs.
ALL_REDUCE_STEP_MS = 6.0
_SMALLEST_TIMED_CHUNK = 16


def step_times(settings):
    if settings.measurements:
        return MeasuredTimes(settings.profile, Path(settings.measurements), settings.layers)
    return ProfileTimes(settings.profile)


class ProfileTimes:
    def __init__(self, profile):
        self._profile = profile

    def seconds(self, prefills, contexts, drafts):
        tokens = sum(count for count, _ in prefills) + len(contexts) + drafts
        attention = sum(count * (before + count / 2) for count, before in prefills)
        sequences = len(prefills) + len(contexts)
        return self._profile.step_seconds(tokens, sequences, attention, sum(contexts))


class MeasuredTimes:
    """Reads the tables of casys-kaist/LLMServingSim, which are in microseconds."""

    def __init__(self, profile, folder, layers):
        def rows(name):
            return list(csv.reader((folder / name).read_text().splitlines()))[1:]

        repeats = {"embedding": 1, "final_layernorm": 1, "layernorm": 2 * layers}
        dense, head, attention = Counter(), Counter(), {}
        for kernel, tokens, time in rows("dense.csv"):
            dense[(int(tokens),)] += float(time) * repeats.get(kernel, layers)
        for _, sequences, time in rows("per_sequence.csv"):
            head[(int(sequences),)] += float(time)
        for *sizes, time in rows("attention.csv"):
            point = tuple(map(int, sizes))
            # Only at powers of two is the grid full enough to interpolate in.
            if not any(size & (size - 1) for size in point):
                attention[point] = float(time) * layers
        self._dense, self._head, self._attention = Table(dense), Table(head), Table(attention)
        self._profile, self._largest = profile, self._dense.keys[-1]

    def seconds(self, prefills, contexts, drafts):
        tokens = sum(count for count, _ in prefills) + len(contexts) + drafts
        dense = self._dense(min(tokens, self._largest)) * max(tokens / self._largest, 1)
        head = self._head(len(prefills) + len(contexts) + drafts)
        reduce_ms = ALL_REDUCE_STEP_MS + self._profile.all_reduce_ms * tokens
        kernels = (dense + head + self._attending(prefills, contexts)) / 1e6
        return kernels + (reduce_ms / 1000 if self._profile.gpus > 1 else 0.0)

    def _attending(self, prefills, contexts):
        """A row has one chunk, so the decodes go with the first, and the others are timed alone."""
        first, *others = [
            (max(min(count - done, self._largest), _SMALLEST_TIMED_CHUNK), before + done)
            for count, before in prefills
            for done in range(0, count, self._largest)
        ] or [(0, 0)]
        mixed = self._attention(*first, len(contexts), sum(contexts) / max(len(contexts), 1))
        return mixed + sum(self._attention(*chunk, 0, 0) for chunk in others)


@dataclass(frozen=True)
class MeasuredProfile(Profile):
    """Gives the simulator the step times that timed vLLM has."""

    times: MeasuredTimes = field(kw_only=True, compare=False)

    @classmethod
    def of(cls, profile, measurements, layers):
        times = MeasuredTimes(profile, Path(measurements), layers)
        return cls(**asdict(profile) | {"jitter": 0.0}, times=times)

    def step_seconds(self, tokens, sequences, prefill_attention, decode_context):
        """It is told only sums, so it takes a step's chunks as one with as much attention."""
        if tokens == sequences:
            # An imported sequence computes one token, which to the kernels is a decode.
            prefill_attention, decode_context = 0, decode_context + prefill_attention
        decodes = sequences - bool(prefill_attention) if decode_context else 0
        chunk = tokens - decodes * (1 + self.draft_tokens) if prefill_attention else 0
        prefills = [(chunk, max(prefill_attention / chunk - chunk / 2, 0))] if chunk > 0 else []
        contexts = [decode_context / decodes] * decodes if decodes else []
        return self.times.seconds(prefills, contexts, decodes * self.draft_tokens)


class Table:
    """Linear between points, on each axis in turn; flat below the first, and linear past the last.

    The grid may be ragged.
    """

    def __init__(self, points):
        groups = {}
        for (first, *rest), value in points.items():
            groups.setdefault(first, {})[tuple(rest)] = value
        self.keys = sorted(groups)
        self._below = [groups[k][()] if () in groups[k] else Table(groups[k]) for k in self.keys]

    def __call__(self, x, *rest):
        def at(index):
            return self._below[index](*rest) if rest else self._below[index]

        index = min(bisect_left(self.keys, x), len(self.keys) - 1)
        if index == 0 or self.keys[index] == x:
            return at(index)
        left, right, low = self.keys[index - 1], self.keys[index], at(index - 1)
        return low + (at(index) - low) * (x - left) / (right - left)
