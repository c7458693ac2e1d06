"""Whether KV can leave a backend, the quicker way to move a stream, and the moves of a drain."""

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.decisions import Move
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.load.backend import Backend


def why_no_transfer(
    view: FleetView, job: Job, source: Backend, now: float, capped: bool = True
) -> str | None:
    if not job.spec.can_hand_off:
        return "request_features"
    if len(view.ledger.usable) < 2:
        return "single_backend"
    if not source.spec.exports:
        return "no_connector"
    if not any(view.links.works(source, b, now) for b in view.candidates(job)):
        return "no_link"
    if (capped or view.tuning.transfer_cap_tokens is not None) and not view.may_transfer(
        job.context
    ):
        return "transfer_cap"
    return None


def can_move(view: FleetView, job: Job) -> bool:
    return job.movable and job.stage is Stage.DECODING and job not in view.ledger.moves


def price_move(view: FleetView, job: Job, target: Backend, reason: str, now: float) -> Move:
    source = view.ledger.backends[job.backend]
    recompute = target.wait(now) + target.prefill_seconds(job, target.cached_tokens(job))
    # An export reads the source's prefix cache; without one it would recompute there too.
    if source.up and source.spec.caches_prefixes and view.links.works(source, target, now):
        # The export yields a token, so its two halves are felt as two short pauses.
        export = source.wait(now) + source.prefill_seconds(job, source.whole_blocks(job))
        if source.draining:
            # All its streams export at once, and each computes about half a block.
            others = (len(source.decodes) - 1) * source.spec.block_size / 2
            export += others * source.latency.token_seconds(0)
        missed = source.latency.export_miss * source.prefill_seconds(job, 0)
        with_kv = max(export, target.landing_seconds(job.context, now)) + missed
        # What is computed again also stalls the streams beside it. KV wins a close call.
        cost = with_kv + (missed if len(source.decodes) > 1 else 0.0)
        close = recompute * (2 if target.decodes else 1) + 2 * target.decode_step()
        if cost < close or not (target.latency.learned or missed > export):
            return Move(job, target.name, True, reason, with_kv)
    return Move(job, target.name, False, reason, recompute)


def drain_moves(view: FleetView, now: float) -> list[Move]:
    """Empties the backends that are being drained, under every policy."""
    moves: list[Move] = []
    for source in view.ledger.backends.values():
        if not source.draining:
            continue
        for job in source.decodes:
            if not can_move(view, job) or now - job.last_moved < tuned.ASK_AGAIN:
                continue
            targets = [b for b in view.sample(view.candidates(job)) if b.has_room(job.context)]
            if not targets:
                continue
            target = min(targets, key=lambda b: (b.backlog(now) > tuned.DRAIN_BACKLOG, b.kv_used))
            move = price_move(view, job, target, "drain", now)
            if _had_better_wait(move, source, target, now):
                continue
            if not view.may_transfer(job.context):
                if view.ledger.kv_in_transfer:
                    break
                move.with_kv = False  # It could never pass a fixed cap.
            view.ledger.order_move(move, now)
            moves.append(move)
    return moves


def _had_better_wait(move: Move, source: Backend, target: Backend, now: float) -> bool:
    """Where it is, a stream gets a token in each step. Once it is cut, it waits out prefills."""
    most = move.job.slo.stall / 2
    if move.with_kv:
        return max(source.backlog(now), target.backlog(now)) > most
    return target.backlog(now) > min(most, tuned.DRAIN_BACKLOG)
