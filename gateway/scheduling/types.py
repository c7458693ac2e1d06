"""The plain types that every layer shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import inf

# The OpenAI SDK gives up after this long.
QUEUE_TIMEOUT = 600.0
# OpenAI's and Anthropic's clients ignore a longer Retry-After.
LONGEST_RETRY_AFTER = 60.0
DEFAULT_CHUNK_SIZE = 2048


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True, slots=True)
class Slo:
    """A request's targets, in seconds."""

    name: str = "chat"
    ttft: float = inf
    tpot: float = inf
    stall: float = inf
    # The fleet's own speed sets these for each request, to no less than the times above.
    auto_ttft: bool = False
    auto_tpot: bool = False
    shed: bool = False
    # Its class lets tool calls be held until the answer ends, so that it can be cut inside one.
    whole_tool_calls: bool = False
    # `None` is the default: `QUEUE_TIMEOUT`, or off for batch work.
    queue_timeout: float | None = None
    # Added to `ttft` for each 1,000 tokens that a request adds to its session.
    ttft_per_1k: float = 0.0
    # In seconds, or else in TTFT SLOs. `None` is the default: off, unless `ttft` is automatic.
    longest_wait: float | None = None
    longest_wait_is_multiple: bool = False

    def with_times(self, ttft: float | str | None, tpot: float | str | None) -> "Slo":
        """Each is in seconds, or is `"auto"`, or is `None` to stay as it is."""
        slo = self
        if ttft is not None:
            seconds = AUTO.ttft if isinstance(ttft, str) else ttft
            slo = replace(slo, ttft=seconds, auto_ttft=isinstance(ttft, str))
        if tpot is not None:
            seconds = AUTO.tpot if isinstance(tpot, str) else tpot
            slo = replace(slo, tpot=seconds, auto_tpot=isinstance(tpot, str))
        return slo

    @property
    def is_auto(self) -> bool:
        return self.auto_ttft or self.auto_tpot

    @property
    def is_batch(self) -> bool:
        return self.ttft == inf and self.tpot == inf

    @property
    def longest_queued(self) -> float:
        if self.queue_timeout is None:
            return inf if self.is_batch else QUEUE_TIMEOUT
        return self.queue_timeout


# Nobody notices a first token under a second, or reads 20 tokens in one.
AUTO = Slo("chat", 1.0, 0.050, auto_ttft=True, auto_tpot=True)
BUILT_IN_CLASSES = {
    "chat": AUTO,
    "agent": Slo("agent", 3.0, 0.080),
    "codegen": Slo("codegen", 10.0, 0.050),
    "batch": Slo("batch"),
}


@dataclass(frozen=True, slots=True)
class BackendSpec:
    """What is known of a backend apart from its load. `None` means not configured."""

    name: str
    role: Role | None = None
    kv_tokens: int | None = None
    chunk_size: int | None = None
    max_sequences: int = 256
    exports: bool = False
    imports: bool = False
    caches_prefixes: bool = True
    # It has been failing real requests, so it is used only when no other backend can be.
    on_trial: bool = False
    # KV moves only between backends of one group.
    kv_group: str = ""
    # Its URL hides several engines, so nothing can be predicted of it and nothing is held back.
    opaque: bool = False
    # Its `max_sequences` was configured or reported, rather than assumed.
    knows_max_sequences: bool = False
    # Backends that give the same name here take their steps together.
    steps_with: str = ""
    # Its prefix cache keeps only whole blocks, so a slice ends at a multiple of this.
    block_size: int = 64
    # The size of the tier in CPU memory to which it copies its KV, if it is known to have one.
    offload_tokens: int | None = None
    # False while it is drained gently: the sessions that it holds go on.
    takes_new_sessions: bool = True
    # False if its streams get no token until a prefill's last chunk is over.
    decodes_in_prefill: bool = True


@dataclass(frozen=True, slots=True)
class Load:
    """What a backend reports of itself. `None` means unknown, not empty."""

    # The share of its KV that is in use.
    kv_usage: float | None = None
    # Sequences, as the engine counts them.
    running: int | None = None
    waiting: int = 0
    # The LoRA adapters that are running, and how many may run at once.
    adapters: frozenset[str] = frozenset()
    max_adapters: int | None = None
    # Of those waiting: the ones that wait for KV to load, or for anything else but capacity.
    deferred: int = 0
    # With speculative decoding: the tokens that are drafted for a stream in each step.
    draft_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Tuning:
    """The three sliders (`None` lets one set itself) and the few other settings."""

    prefill_share: float | None = None
    decode_share: float | None = None
    transfer_cap_tokens: int | None = None
    max_wait: float = 30.0
    flow_decodes: bool = True
    warm_up: float = 30.0
    weights: Mapping[str, float] = field(default_factory=dict)

    def decoders_of(self, backends: int) -> int | None:
        """How many of them a fixed slider makes decode-heavy."""
        if self.decode_share is not None:
            return round(self.decode_share * backends)
        if self.prefill_share is not None:
            return backends - round(self.prefill_share * backends)
        return None


# A hash of a prompt up to some point, and the number of tokens up to there.
PrefixMark = tuple[int, int]
