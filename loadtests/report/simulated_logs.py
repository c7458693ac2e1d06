"""The request log that a gateway would have written of a simulated run."""

from collections import defaultdict

import msgspec

from gateway.lab.simulation.simulator import Simulator
from gateway.scheduling.decisions import Start
from gateway.scheduling.scheduler import Scheduler
from gateway.telemetry.opaque import OpaqueIds
from gateway.telemetry.record import FleetRecord, RequestRecord, milliseconds

# Noon in UTC, on the first of June 2026.
EPOCH = 1_780_315_200


class _Watched(Scheduler):
    def __init__(self, policy):
        super().__init__(policy)
        self.sent, self.legs, self.ended = {}, defaultdict(list), []

    def decide(self, now):
        decisions = super().decide(now)
        for start in [decision for decision in decisions if isinstance(decision, Start)]:
            self.sent.setdefault(start.job, now)
            self.legs[start.job] += filter(None, (start.pull_from, start.backend))
        return decisions

    def exported(self, job, leased, now):
        landing = super().exported(job, leased, now)
        self.legs[job].append(landing.backend)
        return landing

    def was_cut(self, job, generated, now):
        self.legs[job].append(backend := super().was_cut(job, generated, now))
        return backend

    def finished(self, job, now, completed):
        super().finished(job, now, completed)
        if completed:
            self.ended.append((job, now, sum([b.requests for b in self.ledger.usable])))


def simulated_log(requests, fleet, deployment, seed=1):
    """Its records, in the order of their ends."""
    watched, ids = _Watched(deployment.build_policy()), OpaqueIds()
    Simulator(fleet, deployment, seed, scheduler=watched).run(requests)
    records, due = [], 0.0
    for job, ended, running in watched.ended:
        spec, request = job.spec, requests[job.id]
        record = RequestRecord(
            timestamp=round(EPOCH + job.arrived, 4),
            request_id=f"{job.id:032x}",
            route="/v1/chat/completions",
            tenant=spec.tenant,
            model="simulated",
            slo_class=job.slo.name,
            ttft_slo_ms=milliseconds(job.ttft_slo),
            tpot_slo_ms=milliseconds(job.slo.tpot),
            input_tokens=job.prompt_tokens,
            output_tokens=job.generated,
            ttft_ms=milliseconds(job.ttft) if spec.observed else None,
            tpot_ms=milliseconds(job.tpot) if spec.observed else None,
            stall_ms=milliseconds(job.stall),
            queue_ms=milliseconds(watched.sent[job] - job.arrived),
            duration_ms=milliseconds(ended - job.arrived),
            legs=watched.legs[job],
            status=200,
            outcome="met" if job.met_slo else "missed",
            session=ids.session(spec.tenant, job.turn.session or str(job.id)),
            cached_tokens=min(job.hit.tokens, job.prompt_tokens),
            cached_is_reported=job.hit.is_reported,
            policy=deployment.policy,
            streamed=request.streamed,
            guarded=True,
            resumable=True,
            in_one_piece=not spec.observed,
            can_move=spec.can_move,
            can_hand_off=spec.can_hand_off,
            has_tools=bool(request.tool_call_tokens),
            prefix=ids.prefix(job, list(spec.prefix)),
        )
        if ended >= due:
            due, profile = ended + 10, fleet[0]
            record.fleet = FleetRecord(
                backends=len(fleet),
                requests=running,
                chunk_size=deployment.chunk_size,
                kv_tokens=profile.kv_tokens,
                max_sequences=profile.max_sequences,
                transfers=deployment.connector,
            )
        records.append(record)
    return records


def write_log(path, records):
    path.write_bytes(msgspec.json.Encoder().encode_lines(records))
    return path
