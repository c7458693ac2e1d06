"""What every call needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opentelemetry.trace import Tracer

from gateway.api.outages import Outages
from gateway.api.splits import SplitChooser
from gateway.api.waiting import WaitingBodies
from gateway.batches.service import Batches
from gateway.errors import shutting_down
from gateway.relay.services import Services
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.opaque import OpaqueIds
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.spans import RequestTrace
from gateway.tenants.keys import Keys
from gateway.tenants.limits import Limiter
from gateway.tenants.tenant import Tenant

if TYPE_CHECKING:
    from gateway.api.calls import Call


@dataclass
class ApiState:
    """A reload replaces `keys`."""

    services: Services
    keys: Keys
    limiter: Limiter
    metrics: Metrics
    tracer: Tracer | None
    on_record: Callable[[RequestRecord, RequestTrace, str], None]
    splits: SplitChooser
    batches: Batches | None = None
    accepting: bool = True
    calls: set["Call"] = field(default_factory=set)
    waiting: WaitingBodies = field(default_factory=WaitingBodies)
    outages: Outages = field(default_factory=Outages)
    ids: OpaqueIds = field(default_factory=OpaqueIds)

    def model_names(self, tenant: Tenant) -> list[str]:
        catalog = self.services.cluster.catalog
        if tenant.settings.models is None:
            return list(catalog.by_name)
        named = {n: catalog.splits.get(n) or model for n, (model, *_) in catalog.by_name.items()}
        return [n for n, each in named.items() if tenant.may_use(each.name, *each.aliases)]

    def require_open(self) -> None:
        if not self.accepting:
            raise shutting_down()
