"""What every request's relay shares."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.config import Settings
from gateway.live.cluster import Cluster
from gateway.relay.quarantine import Quarantine
from gateway.state.responses import StoredResponses


@dataclass(slots=True)
class Seam:
    time: float
    request_id: str
    reason: str
    source: str
    target: str
    tokens: int


@dataclass(slots=True)
class Services:
    # Replaced on a reload.
    settings: Settings
    cluster: Cluster
    responses: StoredResponses
    on_move: Callable[[Seam], None]
    quarantine: Quarantine = field(default_factory=Quarantine)
    # Retries that have been made and that later requests have not yet earned back.
    retries_owed: float = 0.0
