"""Empties the backends that are being drained, under every policy."""

from gateway.scheduling.decisions import Move
from gateway.scheduling.moves import can_move, price_move
from gateway.scheduling.view import FleetView

# A stream that declined, as in the middle of held-back text, is asked again after this long.
_ASK_AGAIN = 0.5
# Recomputes queue on their target, and a stream is silent while it waits there.
_LONGEST_BACKLOG = 0.5


def drain_moves(view: FleetView, now: float) -> list[Move]:
    moves: list[Move] = []
    for source in view.ledger.backends.values():
        if not source.draining:
            continue
        for job in source.decodes:
            if not can_move(view, job) or now - job.last_moved < _ASK_AGAIN:
                continue
            targets = [b for b in view.sample(view.candidates(job)) if b.has_room(job.context)]
            if not targets:
                continue
            target = min(targets, key=lambda b: (b.backlog(now) > _LONGEST_BACKLOG, b.kv_used))
            move = price_move(view, job, target, "drain", now)
            if not move.with_kv and target.backlog(now) > _LONGEST_BACKLOG:
                continue
            if not view.may_transfer(job.context):
                if view.ledger.kv_in_transfer:
                    break
                move.with_kv = False  # It could never pass a fixed cap.
            view.ledger.order_move(move, now)
            moves.append(move)
    return moves
