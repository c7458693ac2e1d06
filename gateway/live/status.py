"""The gateway's state as its operators see it, in JSON."""

import asyncio
from contextlib import suppress
from time import monotonic, time
from typing import Any

import msgspec

from gateway.live.cluster import Cluster
from gateway.live.fleet import Fleet
from gateway.live.peers import Peers
from gateway.state.base import Store
from gateway.state.slack import EXPIRY, RequestSlack, Snapshot, slack_key
from gateway.telemetry.record import milliseconds


class Status:
    def __init__(self, cluster: Cluster, peers: Peers, store: Store) -> None:
        self._cluster, self._peers, self._store = cluster, peers, store

    @property
    def fleets(self) -> list[Fleet]:
        return [fleet for name, fleet in self._cluster.fleets.items() if name]

    @property
    def has_company(self) -> bool:
        return bool(self._peers.names)

    def load(self) -> tuple[int, int]:
        """This replica's waiting requests, and all its live ones."""
        fleets = self.fleets
        return sum(f.scheduler.waiting for f in fleets), sum(len(f.requests) for f in fleets)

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
            for fleet in self.fleets
            for job, request in fleet.requests.items()
        ]
        return Snapshot(replica=self._peers.replica, timestamp=time(), requests=requests)

    def publish_slack(self) -> None:
        if not self._store.degraded:
            snapshot = self.snapshot()
            self._store.put(slack_key(snapshot.replica), msgspec.json.encode(snapshot), EXPIRY)

    async def snapshots(self) -> list[Snapshot]:
        found = [self.snapshot()]
        for value in await asyncio.gather(
            *(self._store.get(slack_key(n)) for n in self._peers.names)
        ):
            with suppress(msgspec.DecodeError):
                found.append(msgspec.json.decode(value or b"", type=Snapshot))
        return found

    def describe(self) -> dict[str, Any]:
        fleets, now = self.fleets, monotonic()
        broken = [pair for f in fleets for pair in f.scheduler.broken_links(now)]
        shown = [self.fleet(fleet) for fleet in fleets]
        return {
            "replica": self._peers.replica,
            "other_replicas": self._peers.names,
            "state_degraded": self._store.degraded,
            "ready": self._cluster.ready,
            "backends": [self.backend(name) for name in self._cluster.servers],
            "fleets": shown,
            "sliders": shown[0]["sliders"] if shown else None,
            "queue": self.load()[0],
            "kv_in_transfer_tokens": sum(f.scheduler.snapshot(now).kv_in_transfer for f in fleets),
            "broken_links": [{"source": source, "target": target} for source, target in broken],
            "unmeetable_slos": [found for fleet in fleets for found in fleet.unmeetable()],
        }

    def fleet(self, fleet: Fleet) -> dict[str, Any]:
        state = fleet.scheduler.snapshot(monotonic())
        usable, decoders, cap = state.backends, state.decode_heavy, state.transfer_cap
        return {
            "name": fleet.name,
            "sliders": {
                "prefill_share": (usable - decoders) / max(usable, 1),
                "decode_share": decoders / max(usable, 1),
                "transfer_cap_tokens": None if cap == float("inf") else round(cap),
            },
            "backends_usable": usable,
            "idle_backends": state.idle,
            "queued_requests": sum(fleet.scheduler.waiting_by_tenant().values()),
            "backends_needed": round(state.backends_needed, 2),
            "tenants_over_share": state.tenants_over_share,
            "sessions": state.sessions,
            "auto_slo": state.auto_slo
            and {
                f"{name}_ms": milliseconds(getattr(state.auto_slo, name))
                for name in ("ttft", "ttft_per_1k", "tpot")
            },
        }

    def backend(self, name: str) -> dict[str, Any]:
        backend, server = self._cluster.backend(name), self._cluster.servers[name]
        facts, spec, fleet = server.facts, backend.spec, self._cluster.fleet_of(name)
        return {
            "name": name,
            "url": server.settings.url,
            "fleet": fleet.name,
            "up": server.up,
            "problem": server.problem,
            "on_trial": server.on_trial,
            "draining": backend.draining,
            "warming_up": backend.warming_up,
            "role": backend.role,
            "engine": facts.dialect.name if facts.models else None,
            "version": facts.version,
            "emulated": facts.emulated,
            "models": list(facts.models),
            "weights": server.weights.get(facts.base_model),
            "hides_engines": facts.opaque,
            "connector": facts.connector and facts.connector.name,
            "exports_kv": spec.exports,
            "imports_kv": spec.imports,
            "cuts_probed": facts.continuation.settled,
            "pins_because": facts.why_no_transfer,
            "no_import_because": facts.why_no_import,
            "steps_with": spec.steps_with or None,
            "prefills": backend.prefills,
            "decodes": backend.requests - backend.prefills,
            "foreign_requests": backend.foreign,
            "sessions": backend.sessions,
            "sequences": backend.sequences,
            "max_sequences": backend.max_sequences,
            "kv_booked_tokens": backend.booked_kv,
            "kv_leased_tokens": backend.leased_kv,
            "kv_usage": backend.kv_usage and round(backend.kv_usage, 4),
            "chunk_size": backend.chunk_size,
            "decode_step_ms": milliseconds(backend.decode_step),
            "full_step_ms": milliseconds(backend.full_step),
        }

    def drain(self, name: str) -> dict[str, Any]:
        """It counts every replica's streams, but can give reasons only for this one's."""
        names = [server.name for server in self._cluster.named(name)]
        homes = [(self._cluster.fleet_of(n), n) for n in names]
        requests = [f.requests.get(job) for f, n in homes for job in f.scheduler.jobs_on(n)]
        unbooked = sum(
            self._cluster.unscheduled_legs[n] + self._peers.unbooked_on(n) for n in names
        )
        has_none = not unbooked and all(f.scheduler.is_empty(n) for f, n in homes)
        unsure = self._peers.why_unsure() or (self._runs_others(names) if has_none else None)
        backends = [self._cluster.backend(n) for n in names]
        takes_new = all(b.spec.takes_new_sessions and not b.draining for b in backends)
        return {
            "name": name,
            "draining": any(backend.draining for backend in backends),
            "empty": has_none and not unsure,
            "unknown_because": unsure,
            "streams": len(requests) + unbooked,
            "unmovable": [
                {"request_id": request.request_id, "reason": request.why_unmovable}
                for request in requests
                if request and request.why_unmovable
            ],
            "takes_new_sessions": takes_new,
            "sessions": sum(backend.sessions for backend in backends),
        }

    def _runs_others(self, names: list[str]) -> str | None:
        """Those of a replica that is cut off, or a background response whose replica has gone."""
        loads = [self._cluster.servers[name].load for name in names]
        if any(load.running or load.waiting for load in loads):
            return "its own metrics show requests that no replica knows of"
        return None
