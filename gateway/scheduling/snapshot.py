"""A scheduler's state as plain data, for those who only look."""

from dataclasses import dataclass

from gateway.scheduling.types import BackendSpec, Role, Slo


@dataclass(slots=True)
class BackendSnapshot:
    spec: BackendSpec
    role: Role
    draining: bool
    warming_up: bool
    # Its requests, and those of them that are prefilling.
    requests: int
    prefills: int
    sequences: int
    max_sequences: int
    foreign: int
    # The live sessions whose latest context it has.
    sessions: int
    booked_kv: int
    leased_kv: int
    kv_usage: float | None
    chunk_size: int
    decode_step: float
    full_step: float


@dataclass(slots=True)
class Snapshot:
    """The counts of backends are of those that are usable."""

    backends: int
    decode_heavy: int
    idle: int
    backends_needed: float
    transfer_cap: float
    kv_in_transfer: int
    tenants_over_share: list[str]
    # Of this replica's requests that wait: those past their TTFT SLO, and the longest wait.
    late: int
    oldest_wait: float
    sessions: int
    # What `auto` comes to, once the fleet has been timed.
    auto_slo: Slo | None


@dataclass(frozen=True, slots=True)
class Unmeetable:
    slo_class: str
    # ttft or tpot
    slo: str
    wanted: float
    possible: float


@dataclass(frozen=True, slots=True)
class IdleTimes:
    """The seconds that the quickest backend would take for a request, with nothing else to do."""

    ttft: float = 0.0
    short_prompts_ttft: float = 0.0
    tpot: float = 0.0
    # The backend may be this many times quicker, if it has not been timed yet.
    margin: float = 1.0
