"""Everything that a policy may look at."""

from math import inf

from gateway.scheduling.attainment import Attainment
from gateway.scheduling.backend import Backend
from gateway.scheduling.job import Job
from gateway.scheduling.ledger import Ledger
from gateway.scheduling.links import Links
from gateway.scheduling.outputs import OutputLengths
from gateway.scheduling.types import Slo, Tuning

# Left to itself, the transfer cap is this share of the fleet's KV.
_TRANSFER_SHARE = 0.1
# Clients can ask for any SLO, so only the most recently used are remembered.
_MOST_SLOS = 128


class FleetView:
    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.ledger = Ledger()
        self.links = Links()
        self.attainment = Attainment()
        self._outputs: dict[Slo, OutputLengths] = {}
        self.transfer_cap = inf

    def fleet_changed(self) -> None:
        if self.tuning.transfer_cap_tokens is not None:
            self.transfer_cap = float(self.tuning.transfer_cap_tokens)
        else:
            self.transfer_cap = _TRANSFER_SHARE * sum(b.kv_capacity for b in self.ledger.usable)

    def outputs(self, slo: Slo) -> OutputLengths:
        self._outputs[slo] = lengths = self._outputs.pop(slo, None) or OutputLengths()
        if len(self._outputs) > _MOST_SLOS:
            del self._outputs[next(iter(self._outputs))]
        return lengths

    def may_transfer(self, kv_tokens: int) -> bool:
        in_transfer = self.ledger.kv_in_transfer
        # A cap that set itself lets one stream through, however large; a fixed cap is strict.
        alone = not in_transfer and self.tuning.transfer_cap_tokens is None
        return alone or in_transfer + kv_tokens <= self.transfer_cap

    def candidates(self, job: Job) -> list[Backend]:
        """Where the job may run. Backends that failed it, or are on trial, come last of all."""
        backends = self.ledger.usable
        if job.eligible is not None:
            backends = [b for b in backends if b.name in job.eligible]
        if job.failed_on:
            backends = [b for b in backends if b.name not in job.failed_on] or backends
        return [b for b in backends if not b.spec.on_trial] or backends

    def importers(self, job: Job, source: Backend, now: float) -> list[Backend]:
        return [b for b in self.candidates(job) if self.links.works(source, b, now)]
