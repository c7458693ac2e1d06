"""Take turns: the order in which tenants are offered the open backends."""

from collections.abc import Iterator

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.taichi.queue import PrefillQueue


def in_turn(
    view: FleetView, queues: dict[str, PrefillQueue], open_backends: list[Backend]
) -> Iterator[tuple[PrefillQueue, bool]]:
    """Each tenant's queue, and whether that tenant is over its share.

    One that is must not spend the slack that others wait for, nor take the last free backend.
    """
    others_wait = False
    for tenant in view.shares.in_turn(queues)[: tuned.TENANTS_AHEAD]:
        over_share = tenant in view.shares.over_share
        if over_share and (others_wait or _only_one_is_free(view, open_backends)):
            return
        yield queues[tenant], over_share
        others_wait = others_wait or (not over_share and bool(queues[tenant].on_time.jobs))


def _only_one_is_free(view: FleetView, open_backends: list[Backend]) -> bool:
    return len(view.ledger.usable) > 2 and sum(not b.prefills for b in open_backends) < 2
