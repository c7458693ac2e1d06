"""Flowing decode: streams move away from KV that is running out, and out of the way of prefills."""

from itertools import islice

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.decisions import Move
from gateway.scheduling.fleet.moves import can_move, price_move
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.taichi.handoff import longest_pause
from gateway.scheduling.policies.taichi.room import watermark
from gateway.scheduling.types import Role


def flow(view: FleetView, now: float, prefills_wait: bool) -> list[Move]:
    moves: list[Move] = []
    leaving = {job.backend for job in view.ledger.moves}
    for source in view.ledger.usable:
        # One at a time from each backend: every move changes the case for the next.
        if not source.decodes or source.name in leaving:
            continue
        move = _relieve_kv(view, source, now)
        if not move and prefills_wait and source.role is Role.PREFILL:
            move = _clear_the_way(view, source, now)
        if move and view.may_transfer(move.job.context):
            view.ledger.order_move(move, now)
            moves.append(move)
    return moves


def _settled(view: FleetView, source: Backend, now: float) -> list[Job]:
    return [j for j in source.decodes if now - j.last_moved > tuned.SETTLE and can_move(view, j)]


def _relieve_kv(view: FleetView, source: Backend, now: float) -> Move | None:
    """Moves a stream before vLLM has to preempt one, which would stall it for far longer."""
    usage = source.kv_used / source.kv_capacity
    if usage < tuned.LOWEST_WATERMARK or usage < watermark(source):
        return None
    jobs = _settled(view, source, now)
    jobs.sort(key=lambda j: (j.tpot_slack(now), j.context), reverse=True)
    for target in sorted(view.sample(view.ledger.usable), key=lambda b: b.kv_used / b.kv_capacity):
        if target is not source and (move := _relieve_onto(view, target, jobs, usage, now)):
            return move
    return None


def _relieve_onto(
    view: FleetView, target: Backend, jobs: list[Job], usage: float, now: float
) -> Move | None:
    # The target must end up emptier than the source is now, by a margin.
    gap = (usage - target.kv_used / target.kv_capacity) * target.kv_capacity
    largest = gap * tuned.GAP_FILLED
    fitting = (j for j in jobs if j.context <= largest and j.may_use(target.name))
    for job in islice(fitting, tuned.MOVES_PRICED):
        if target in view.candidates(job) and target.has_room(job.context):
            move = price_move(view, job, target, "kv_pressure", now)
            if move.predicted_pause <= min(longest_pause(job), job.tpot_slack(now)):
                return move
    return None


def _clear_the_way(view: FleetView, source: Backend, now: float) -> Move | None:
    """A stream that is out of slack on a prefill-heavy backend holds its gate shut."""
    # With many streams here, moving one would open nothing.
    if source.prefills or len(source.decodes) - len(source.batch_decodes) > tuned.MOVES_PRICED:
        return None
    for job in _settled(view, source, now):
        if job.slo.is_batch or view.copy_would_evict(job, source):
            continue
        if job.met_ttft and job.tpot_slack(now) < source.full_step():
            importers = [b for b in view.decoders(job) if view.links.works(source, b, now)]
            targets = [b for b in importers if b.has_room(job.context, tuned.DECODER_FULL)]
            targets = [b for b in targets if b.decode_step() < job.pace]
            if targets:
                target = min(targets, key=lambda b: b.landing_seconds(job.context, now))
                move = price_move(view, job, target, "tpot_slack", now)
                gain = job.still_to_bank(target.decode_step(), tuned.PAUSE_QUANTILE)
                if move.with_kv and move.predicted_pause < min(gain, longest_pause(job)):
                    return move
    return None
