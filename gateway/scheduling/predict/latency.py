"""One backend's latency model, learned online from the times of its tokens."""

from collections import deque
from statistics import median_low

from gateway.scheduling.predict.chunks import count_steps, usual_size_for
from gateway.scheduling.predict.fitting import SETTLED_AFTER, OnlineFit
from gateway.scheduling.types import DEFAULT_CHUNK_SIZE

# The chunk size is the median of this many estimates, so that a hiccup does not move it.
_CHUNK_ESTIMATES = 5
# A lower size needs this many steps, and at most this many times the delay that is predicted.
_FEWEST_STEPS, _MOST_DELAY = 2.3, 1.5
# In a prefill of nearly a whole chunk, as believed, steps are too long to be taken for late ones.
_FEWEST_LONG_STEPS = 1.25
# Exports that are priced as dear are not made, and so not timed again: the price has to fade.
_MISS_KEPT_PER_REPORT = 0.999

# What one prefill asks of a backend: steps weighted by their decode time, tokens, attention.
Work = tuple[float, float, float]


class LatencyModel:
    """The starting weights are those of a mid-sized model on a data-centre GPU."""

    def __init__(self, chunk_size: int | None = None) -> None:
        self.set_chunk_size(chunk_size)
        # The share of a stream's context that an export computes again. With sliding-window or
        # hybrid attention, the prefix cache may hold none of it.
        self.export_miss = 0.0
        self.draft_tokens = 0
        # A decode step: a constant, its sequences, and the KV tokens that they read.
        self._decode = OnlineFit((0.015, 5e-5, 1e-7), (1, 30, 40_000), memory=200)
        # A prefill: a constant, then `Work`. The decode steps that it shares are free in part.
        self._prefill = OnlineFit((0.004, 1.0, 1e-4, 5e-9), (1, 0.03, 1500, 2e6), memory=100)
        # An import, beyond its wait for the decoder's steps: a constant and its KV tokens.
        self._transfer = OnlineFit((0.005, 2e-6), (1, 2000), memory=50)
        # A load from the offload tier, likewise.
        self._load = OnlineFit((0.03, 5e-6), (1, 30_000), memory=50)

    def set_chunk_size(self, chunk_size: int | None) -> None:
        """`None` has it learned."""
        self.chunk_size = chunk_size or DEFAULT_CHUNK_SIZE
        self._chunk_size_known = chunk_size is not None
        self._chunk_estimates: deque[int] = deque(maxlen=_CHUNK_ESTIMATES)

    @property
    def learned(self) -> bool:
        return self._prefill.samples >= 2

    @property
    def samples(self) -> tuple[int, int]:
        """Of decode steps, and of prefills."""
        return self._decode.samples, self._prefill.samples

    @property
    def knows_chunk_size(self) -> bool:
        return self._chunk_size_known or bool(self._chunk_estimates)

    @property
    def is_settled(self) -> bool:
        return min(self.samples) > SETTLED_AFTER

    def decode_step(self, decodes: float, kv_tokens: float) -> float:
        w = self._decode.weights
        return w[0] + w[1] * decodes + w[2] * kv_tokens

    def chunk_beside(self, decodes: int) -> int:
        """What those streams and their drafts leave of a step's budget."""
        room = self.chunk_size - decodes * (1 + self.draft_tokens)
        return room if room > 16 else 16

    def steps(self, tokens: int, decodes: int) -> int:
        return -(-tokens // self.chunk_beside(decodes))

    def work(self, tokens: int, cached: int, decodes: int, decode_step: float) -> Work:
        # Dividing by the scale keeps this feature the same size on fast and slow hardware.
        steps = self.steps(tokens, decodes) * decode_step / self._decode.scale
        return steps, tokens, tokens * (cached + tokens / 2)

    def prefill(self, tokens: int, cached: int, decodes: int, decode_step: float) -> float:
        """Seconds to compute `tokens` after `cached` ones, beside that many decodes."""
        w = self._prefill.weights
        steps = -(-tokens // self.chunk_beside(decodes)) * decode_step / self._decode.scale
        return w[0] + w[1] * steps + tokens * (w[2] + w[3] * (cached + tokens / 2))

    def token_seconds(self, cached: int) -> float:
        """What one more token adds to a prefill."""
        w = self._prefill.weights
        return w[2] + w[3] * cached

    def tokens_in_step(self, seconds: float, cached: int, decodes: int, decode_step: float) -> int:
        """The most that one step can prefill in that time."""
        full = self.chunk_beside(decodes)
        least, most = (self.prefill(n, cached, decodes, decode_step) for n in (1, full))
        return int(full * min(max(seconds - least, 0.0) / (most - least), 1.0))

    def transfer(self, kv_tokens: int) -> float:
        w = self._transfer.weights
        return w[0] + w[1] * kv_tokens

    def load(self, kv_tokens: int) -> float:
        w = self._load.weights
        return kv_tokens and w[0] + w[1] * kv_tokens

    def fits(self) -> list[tuple[int, float, list[float]]]:
        return [(f.samples, f.scale, f.weights) for f in self._all_fits()]

    def learn_from(self, chunk_size: int, fits: list[tuple[int, float, list[float]]]) -> None:
        """Takes another replica's model, where ours has seen too little."""
        if not (self.learned or self._chunk_size_known):
            self.chunk_size = max(chunk_size, 1)
        for ours, theirs in zip(self._all_fits(), fits, strict=False):
            ours.start_from(*theirs)

    def _all_fits(self) -> tuple[OnlineFit, ...]:
        return self._decode, self._prefill, self._transfer

    def saw_decode_step(self, decodes: int, kv_tokens: float, seconds: float) -> None:
        self._decode.observe((1, decodes, kv_tokens), seconds)
        self._prefill.rescale(self._decode.scale)

    def saw_prefills(self, work: Work, seconds: float) -> None:
        self._prefill.observe((1, *work), seconds)

    def saw_transfer(self, kv_tokens: int, seconds: float) -> None:
        self._transfer.observe((1, kv_tokens), max(seconds, 0.002))

    def saw_load(self, kv_tokens: int, seconds: float) -> None:
        self._load.observe((1, kv_tokens), max(seconds, 0.002))

    def saw_export(self, context: int, decodes: int, decode_step: float, seconds: float) -> None:
        whole = self.prefill(context, 0, decodes, decode_step)
        # With a short context, a miss cannot be told from a hit.
        if whole > 8 * decode_step:
            missed = min(max((seconds - 2 * decode_step) / (whole - 2 * decode_step), 0.0), 1.0)
            self.export_miss += (missed - self.export_miss) / 2

    def doubt_export_miss(self) -> None:
        self.export_miss *= _MISS_KEPT_PER_REPORT

    def saw_steps(self, tokens: int, decodes: int, bare_step: float, gaps: list[float]) -> None:
        """`gaps` are those between a neighbour's steps, while a lone prefill ran."""
        if self._chunk_size_known:
            return
        steps, delay = count_steps([gap - bare_step for gap in gaps])
        estimate = round(tokens / steps) + decodes * (1 + self.draft_tokens)
        # Late steps can make a prefill seem to have more of them, but never fewer.
        explained = _MOST_DELAY * tokens * self.token_seconds(tokens // 2)
        fewest = _FEWEST_LONG_STEPS if tokens > 0.75 * self.chunk_size else _FEWEST_STEPS
        is_clear = steps > fewest and 4 * bare_step < delay < explained
        is_larger = estimate > self.chunk_size and delay > bare_step / 4
        if is_clear or (is_larger and self._chunk_estimates):
            self._chunk_estimates.append(estimate)
            self.chunk_size = max(median_low(self._chunk_estimates), 1)
        elif is_larger:
            self.chunk_size = max(self.chunk_size, usual_size_for(estimate))
