"""The gateway's state as its operators see it: in JSON, in gauges, and in the slack store."""

from time import monotonic, time
from typing import Any

from gateway.live.driver import Driver
from gateway.live.fleet import Fleet
from gateway.scheduling.backend import Backend
from gateway.scheduling.feasibility import Unmeetable, unmeetable
from gateway.scheduling.types import Role
from gateway.state.base import RequestSlack, Snapshot
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import milliseconds


class Status:
    def __init__(self, driver: Driver, fleet: Fleet, replica: str) -> None:
        self._driver, self._fleet, self._replica = driver, fleet, replica
        self._view = driver.scheduler.view
        self._ledger = driver.scheduler.ledger

    def snapshot(self) -> Snapshot:
        now = monotonic()
        requests = [
            RequestSlack(
                request.request_id,
                job.slo.name,
                job.stage,
                job.backend,
                job.generated,
                milliseconds(job.ttft_slack(now)),
                milliseconds(job.tpot_slack(now)),
            )
            for job, request in self._driver.requests.items()
        ]
        return Snapshot(replica=self._replica, timestamp=time(), requests=requests)

    def unmeetable(self) -> list[Unmeetable]:
        return unmeetable(list(self._driver.recent), self._ledger.usable)

    def sliders(self) -> dict[str, float | None]:
        usable, cap = self._ledger.usable, self._view.transfer_cap
        decoders = sum(b.role is Role.DECODE for b in usable)
        return {
            "prefill_share": (len(usable) - decoders) / max(len(usable), 1),
            "decode_share": decoders / max(len(usable), 1),
            "transfer_cap_tokens": None if cap == float("inf") else round(cap),
        }

    def describe(self) -> dict[str, Any]:
        broken = self._view.links.broken(monotonic())
        return {
            "replica": self._replica,
            "ready": self._fleet.ready,
            "backends": [self.backend(name) for name in self._ledger.backends],
            "sliders": self.sliders(),
            "queue": self._driver.scheduler.waiting,
            "kv_in_transfer_tokens": self._ledger.kv_in_transfer,
            "broken_links": [{"source": source, "target": target} for source, target in broken],
            "unmeetable_slos": self.unmeetable(),
            "requests": self.snapshot().requests,
        }

    def backend(self, name: str) -> dict[str, Any]:
        backend, server = self._ledger.backends[name], self._fleet.servers[name]
        latency = backend.latency
        return {
            "name": name,
            "url": server.settings.url,
            "up": server.up,
            "problem": server.problem,
            "on_trial": server.on_trial,
            "draining": backend.draining,
            "role": backend.role,
            "version": server.facts.version,
            "models": list(server.facts.models),
            "exports_kv": backend.spec.exports,
            "imports_kv": backend.spec.imports,
            "pins_because": server.facts.why_no_transfer,
            "prefills": len(backend.prefills),
            "decodes": len(backend.decodes),
            "kv_booked_tokens": backend.booked_kv,
            "kv_leased_tokens": backend.leased_kv,
            "kv_usage": _kv_usage(backend),
            "chunk_size": latency.chunk_size,
            "decode_step_ms": milliseconds(backend.decode_step()),
            "full_step_ms": milliseconds(backend.full_step()),
        }

    def drain(self, name: str) -> dict[str, Any]:
        backend = self._ledger.backends.get(name)
        if backend is None:
            return {"name": name, "draining": False, "empty": True, "streams": 0, "unmovable": []}
        requests = [self._driver.requests[job] for job in (*backend.prefills, *backend.decodes)]
        return {
            "name": name,
            "draining": backend.draining,
            "empty": self._ledger.is_empty(name),
            "streams": len(requests),
            "unmovable": [
                {"request_id": request.request_id, "reason": request.why_unmovable}
                for request in requests
                if request.why_unmovable
            ],
        }

    def set_gauges(self, metrics: Metrics) -> None:
        metrics.clear_labelled_gauges()
        metrics.queued.set(self._driver.scheduler.waiting)
        metrics.live.set(len(self._driver.requests))
        metrics.kv_in_transfer.set(self._ledger.kv_in_transfer)
        for slider, value in self.sliders().items():
            metrics.slider.labels(slider).set(float("inf") if value is None else value)
        for name, backend in self._ledger.backends.items():
            metrics.backend_up.labels(name).set(backend.up)
            metrics.backend_draining.labels(name).set(backend.draining)
            metrics.backend_requests.labels(name, "prefill").set(len(backend.prefills))
            metrics.backend_requests.labels(name, "decode").set(len(backend.decodes))
            for role in Role:
                metrics.backend_role.labels(name, role).set(backend.role is role)
            if (usage := _kv_usage(backend)) is not None:
                metrics.backend_kv.labels(name).set(usage)
        for pair in self._view.links.broken(monotonic()):
            metrics.link_broken.labels(*pair).set(1)
        for found in self.unmeetable():
            metrics.unmeetable.labels(found.slo_class, found.slo).set(found.possible)


def _kv_usage(backend: Backend) -> float | None:
    return round(backend.kv_used / backend.kv_capacity, 4) if backend.spec.kv_tokens else None
