"""Turns one backend's token times into samples for its latency model."""

from itertools import pairwise

from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import STEPS_TO_LAND, Backend, Prefill

# Prefills that overlap share steps, so they are timed together, up to this many tokens' worth.
_CHUNKS_PER_SAMPLE = 8
_SAMPLE_EVERY = 8
_MOST_STEPS = 4096
_STEPS_REMEMBERED = 50


class Stopwatch:
    """Every decode gets a token in every step, so one of them, the witness, counts the steps."""

    def __init__(self, backend: Backend) -> None:
        self.witness: Job | None = None
        self.backend = backend
        self._quiet_steps = 0
        # With drafts a step brings several tokens, and the latency model has the time of one.
        self._tokens_per_step = 1.0
        self._quiet_since = 0.0
        self._busy_since = self._prefill_ended = 0.0
        # When the witness's steps ended, from the last before the prefills that are being timed.
        self._step_ends: list[float] = []
        self._timed: list[Prefill] = []
        self._spoiled = False
        self._same_witness = False

    def choose_witness(self, job: Job | None) -> None:
        self.witness = job
        self._quiet_steps = -1
        self._same_witness = False

    def witness_stepped(self, now: float, tokens: int) -> None:
        backend = self.backend
        if tokens <= 1 + backend.latency.draft_tokens:
            self._tokens_per_step += (tokens - self._tokens_per_step) / _STEPS_REMEMBERED
        if backend.prefills:
            if len(self._step_ends) < _MOST_STEPS:
                self._step_ends.append(now)
            return
        if len(backend.ranks) > 1 and any(rank.prefills for rank in backend.ranks):
            self._quiet_steps = -2
            return
        if self._quiet_steps < 0 or now < self._prefill_ended:
            self._quiet_steps = min(self._quiet_steps + 1, 0)
            self._quiet_since = now
            return
        self._quiet_steps += tokens
        if self._quiet_steps >= _SAMPLE_EVERY:
            self._sample_decode(now)

    def _sample_decode(self, now: float) -> None:
        backend = self.backend
        seconds = (now - self._quiet_since) / self._quiet_steps
        backend.latency.saw_decode_step(*backend.step_load(), seconds)
        self._quiet_steps, self._quiet_since = 0, now

    def became_busy(self, now: float) -> None:
        if self._quiet_steps > 0 and self.witness is not None:
            self._sample_decode(self.witness.last_token)
        backend = self.backend
        self._begin(now + (backend.decode_step() / 2 if backend.decodes else 0.0))

    def _begin(self, now: float) -> None:
        self._busy_since = now
        self._step_ends = [self.witness.last_token] if self.witness else []
        self._timed.clear()
        self._spoiled = False
        # Another replica's stream reports several steps at once.
        self._same_witness = self.witness is not None and not self.witness.owner

    def prefill_ended(self, prefill: Prefill, now: float, completed: bool) -> None:
        backend, timed = self.backend, self._timed
        # The witness's next token may come from the step that ended this prefill.
        self._quiet_steps, self._prefill_ended = -2, now
        self._spoiled |= not (completed and prefill.instructive) or prefill.loaded > 0
        timed.append(prefill)
        tokens = sum([p.tokens for p in timed])
        if backend.prefills and tokens < _CHUNKS_PER_SAMPLE * backend.latency.chunk_size:
            return
        if not self._spoiled:
            work = (sum([p.work[0] for p in timed]), tokens, sum([p.work[2] for p in timed]))
            backend.latency.saw_prefills(work, now - self._busy_since)
        if prefill.loaded and completed and len(timed) == 1:
            self._load_ended(prefill, now)
        teaches = prefill.exports_stream or (prefill.instructive and self._same_witness)
        lone = teaches and len(timed) == 1 and not any(rank.prefills for rank in backend.ranks)
        if lone and completed:
            self._lone_prefill_ended(prefill, now)
        self._begin(now)

    def _load_ended(self, prefill: Prefill, now: float) -> None:
        backend = self.backend
        decodes, step = backend.decode_sequences, backend.decode_step()
        computing = backend.latency.prefill(prefill.tokens, prefill.cached, decodes, step)
        backend.latency.saw_load(prefill.loaded, now - self._busy_since - computing)

    def _lone_prefill_ended(self, prefill: Prefill, now: float) -> None:
        backend = self.backend
        decodes, step = backend.decode_sequences, backend.decode_step()
        if prefill.exports_stream:
            context = prefill.tokens + prefill.cached
            backend.latency.saw_export(context, decodes, step, now - self._busy_since)
        elif len(self._step_ends) < _MOST_STEPS:
            gaps = [end - start for start, end in pairwise([*self._step_ends, now])]
            backend.latency.saw_steps(prefill.tokens, decodes, step * self._tokens_per_step, gaps)

    def landed(self, kv_tokens: int, sent: float, now: float) -> None:
        """Only an import that no prefill delayed says how fast the link is."""
        backend = self.backend
        if not backend.prefills and self._busy_since < sent:
            steps = STEPS_TO_LAND if len(backend.decodes) > 1 else 1.0
            backend.latency.saw_transfer(kv_tokens, now - sent - steps * backend.decode_step())
