"""One backend's booked load, and what it predicts. Only the ledger changes the load."""

from collections import Counter, deque
from dataclasses import dataclass
from math import inf, log2

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job
from gateway.scheduling.load.adapters import Adapters
from gateway.scheduling.load.sequences import SequenceLimit
from gateway.scheduling.predict.latency import LatencyModel, Work
from gateway.scheduling.prefixes.cache import PrefixCache
from gateway.scheduling.types import BackendSpec, Load, Role

# A backend's own count is stale, so only an excess that lasts this many reports is believed.
_REPORTS = 3
# New work waits for the rest of the running step, and for the next, which is planned already.
STEPS_AHEAD = 1.5
# An import then takes one step to start its transfer, and one to decode.
STEPS_TO_LAND = STEPS_AHEAD + 2


@dataclass(slots=True)
class Prefill:
    """A prefill that was sent and has not produced its token yet."""

    tokens: int
    cached: int
    seconds: float
    work: Work
    # A reused cache is hard to predict, and would teach the latency model the wrong speed.
    instructive: bool
    sent: float
    slice_end: int | None = None
    # It exports a running stream, which is quick only if the prefix cache has its context.
    exports_stream: bool = False
    # The tokens that should come back from the offload tier first.
    loaded: int = 0


@dataclass(slots=True)
class StepCount:
    """A backend's steps as predicted, while it has answers that show none."""

    until: float = 0.0
    steps: float = 0.0
    # Those with no prefill and their seconds; and the seconds of the others.
    bare_steps: float = 0.0
    bare_seconds: float = 0.0
    busy: float = 0.0


class Backend:
    def __init__(self, spec: BackendSpec) -> None:
        self.name = spec.name
        self.spec = spec
        self.role = spec.role or Role.PREFILL
        self.up = False
        self.draining = False
        self.latency = LatencyModel(spec.chunk_size)
        self.prefixes = PrefixCache()
        self.sequence_limit = SequenceLimit()
        self.adapters = Adapters()
        # It and the backends that take their steps together with it.
        self.ranks = [self]

        self.prefills: dict[Job, Prefill] = {}
        self.decodes: dict[Job, None] = {}
        # Jobs that wait for their next slice here. Their KV is kept free, or it would be evicted.
        self.between_slices: dict[Job, None] = {}
        # Streams that are moving here, and until when no prefill may get ahead of each.
        self.awaited: dict[Job, float] = {}
        # How many of the decodes have each TPOT SLO.
        self.tpots: Counter[float] = Counter()
        self.batch_decodes: dict[Job, None] = {}
        # How many of the decodes come in one piece.
        self.unseen = 0
        self.counted = StepCount()
        self.prefill_sequences = self.decode_sequences = 0
        self.prefill_tokens = 0
        self.prefill_kv = 0
        self.decode_kv = 0
        self.leased_kv = 0
        self.incoming_kv = 0
        # When the oldest prefill should end, and the predicted time of those behind it.
        self.head_due = 0.0
        self.behind_head = 0.0
        # The backend's own figure less ours: others' traffic, lost leases, shared prefixes.
        self.kv_correction = 0.0
        # Sequences that it reports and that came through no gateway that we hear from.
        self.foreign = 0
        self._excess = deque([0], _REPORTS)

    def reported(self, load: Load) -> None:
        if load.kv_usage is not None and self.spec.kv_tokens:
            # A prefill's KV fills as it runs, so any figure between none and all of it agrees.
            error = load.kv_usage * self.spec.kv_tokens - self.booked_kv
            error = max(error, 0.0) + min(error + self.prefill_kv, 0.0)
            self.kv_correction += (error - self.kv_correction) / 2
        self.adapters.reported(load)
        if load.running is not None:
            self._excess.append(load.running + load.waiting - self.sequences)
            self.foreign = self._excess[-1] if min(self._excess) > 0 else 0
            if not self.adapters.too_many:
                self.sequence_limit.saw(load, self.decode_sequences + self.foreign)
        self.latency.draft_tokens = load.draft_tokens
        self.latency.doubt_export_miss()

    @property
    def usable(self) -> bool:
        return self.up and not self.draining

    @property
    def requests(self) -> int:
        return len(self.prefills) + len(self.decodes)

    @property
    def is_empty(self) -> bool:
        return not (self.requests or self.leased_kv or self.incoming_kv)

    @property
    def sequences(self) -> int:
        """Its requests as the engine counts them: one for each prompt and each choice."""
        return self.prefill_sequences + self.decode_sequences

    @property
    def max_sequences(self) -> int:
        spec = self.spec
        if spec.knows_max_sequences:
            return spec.max_sequences
        return self.sequence_limit.or_assumed(spec.max_sequences)

    @property
    def kv_capacity(self) -> float:
        return self.spec.kv_tokens or inf

    @property
    def booked_kv(self) -> int:
        return self.prefill_kv + self.decode_kv + self.leased_kv

    @property
    def batch_kv(self) -> int:
        return sum([job.context for job in self.batch_decodes])

    @property
    def kv_used(self) -> float:
        kept = sum([job.context for job in self.between_slices]) if self.between_slices else 0
        return max(self.booked_kv + self.kv_correction, 0.0) + self.incoming_kv + kept

    def is_large(self, tokens: int) -> bool:
        """Whether that much KV is worth the rules that protect warm contexts."""
        return tokens > tuned.LARGE * (self.spec.kv_tokens or self.prefixes.size)

    def has_room(self, tokens: int, watermark: float = tuned.KV_WATERMARK) -> bool:
        # An empty backend takes anything: only vLLM can say that a prompt will never fit.
        if not self.requests or self.spec.opaque:
            return True
        return (
            self._slots_taken() + self.foreign < self.max_sequences
            and self.kv_used + tokens <= watermark * self.kv_capacity
        )

    def _slots_taken(self) -> int:
        # A batch of embeddings may have thousands of sequences, which pass through in turn.
        return len(self.prefills) + self.decode_sequences

    def has_room_to_spare(self, tokens: int, share: float) -> bool:
        """For work that yields: it leaves the rest of the KV and of the sequences to others."""
        crowded = self._slots_taken() >= max(int(share * self.max_sequences), 1)
        return self.spec.opaque or (not crowded and self.has_room(tokens, share))

    def tightest_tpot(self, above: float = 0.0) -> float:
        return min([tpot for tpot in self.tpots if tpot > above], default=inf)

    def tightest_guarded(self) -> float:
        """Do no harm: waiting helps no stream whose TPOT SLO is hardly above a bare step."""
        return tuned.TIGHTEST_GUARDED * self.latency.decode_step(1, 0)

    def step_load(self) -> tuple[int, float]:
        """The sequences in a decode step, and the KV tokens that they read."""
        if not self.foreign:
            return self.decode_sequences, self.decode_kv
        return self.decode_sequences + self.foreign, self.decode_kv + max(self.kv_correction, 0.0)

    def decode_step(self) -> float:
        if self.foreign:
            return self.latency.decode_step(*self.step_load())
        return self.latency.decode_step(self.decode_sequences, self.decode_kv)

    def full_step(self) -> float:
        decodes = self.decode_sequences
        chunk = self.latency.chunk_beside(decodes)
        return self.latency.prefill(chunk, 0, decodes, self.decode_step())

    def count_steps(self, now: float) -> None:
        counted = self.counted
        seconds, counted.until = max(now - counted.until, 0.0), now
        if head := next(iter(self.prefills.values()), None):
            steps = self.latency.steps(head.tokens, self.decode_sequences)
            counted.steps += seconds / head.seconds * steps * self.spec.decodes_in_prefill
            counted.busy += seconds
        else:
            bare_steps = seconds / self.decode_step()
            counted.steps += bare_steps
            counted.bare_steps += bare_steps
            counted.bare_seconds += seconds

    def cached_tokens(self, job: Job) -> int:
        if job.slicing.backend == self.name:
            return min(job.slicing.tokens, job.prompt_tokens - 1)
        if not job.spec.prefix or not self.spec.caches_prefixes:
            return 0
        cached = self.prefixes.match(job)
        return cached and min(cached, job.prompt_tokens - 1)

    def prefill_seconds(self, job: Job, cached: int) -> float:
        tokens = job.context - cached
        return self.latency.prefill(tokens, cached, self.decode_sequences, self.decode_step())

    def load_seconds(self, job: Job) -> float:
        """It waits this long for the offload tier, while the GPU is free for others."""
        return self.latency.load(self.prefixes.to_load(job))

    def kept_for_export(self, job: Job) -> int:
        """The tokens of a stream of its own that a new leg here will find in the prefix cache."""
        if not self.spec.caches_prefixes:
            return 0
        return int(self.whole_blocks(job) * (1 - self.latency.export_miss))

    def whole_blocks(self, job: Job) -> int:
        """In tokens. The last, partly filled block is never cached."""
        return (job.context - 1) // self.spec.block_size * self.spec.block_size

    def backlog(self, now: float) -> float:
        """The predicted time left of the prefills sent here."""
        if not self.prefills or self.spec.opaque:
            return 0.0
        return max(self.head_due - now, 0.0) + self.behind_head

    def is_open(self, limit: float, now: float) -> bool:
        """Ready for its next prefill: what it has will end within one step, and within `limit`."""
        if self.awaited and now < max(self.awaited.values()):
            return False
        if not self.prefills or self.spec.opaque:
            return True
        backlog = self.backlog(now) - self.lead()
        return backlog < limit and backlog < self.full_step()

    def lead(self) -> float:
        """How long before its step a prefill must be sent."""
        return tuned.REACH + (STEPS_AHEAD * self.decode_step() if self.decodes else 0.0)

    def wait(self, now: float) -> float:
        """How long new work waits here. A prefill that is overdue is likely to go on being so."""
        if self.spec.opaque:
            return 0.0
        if not self.prefills:
            return STEPS_AHEAD * self.decode_step() if self.decodes else 0.0
        return max(self.head_due - now, (now - self.head_due) / 2) + self.behind_head

    def landing_seconds(self, kv_tokens: int, now: float) -> float:
        """The pause of a stream whose KV is sent here now."""
        steps = STEPS_TO_LAND if self.decodes else 1.0
        return self.backlog(now) + steps * self.decode_step() + self.latency.transfer(kv_tokens)

    def decode_rank(self) -> tuple[bool, bool, int, float]:
        """First those that can import, then the decode-heavy, with small chunks, and fullest."""
        only_exports = self.spec.exports and not self.spec.imports
        held = self.decode_kv - self.batch_kv
        # A learned size is a little off, and equal backends must not swap roles over that.
        chunk_class = round(log2(self.latency.chunk_size))
        return only_exports, self.role is not Role.DECODE, chunk_class, -held
