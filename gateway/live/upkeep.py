"""The work that is done on a timer, away from the path of any token."""

import asyncio
import logging
from time import monotonic

from gateway.live.driver import Driver
from gateway.live.fleet import Fleet
from gateway.live.status import Status
from gateway.state.base import SlackStore

TICK = 0.25

log = logging.getLogger(__name__)


async def publish_slack(status: Status, store: SlackStore) -> None:
    while True:
        await store.publish(status.snapshot())
        await asyncio.sleep(TICK)


async def keep_house(driver: Driver, fleet: Fleet, status: Status) -> None:
    """One sweep over the requests' timeouts costs less than a timer for every token."""
    warned: set[tuple[str, str]] = set()
    broken: set[tuple[str, str]] = set()
    while True:
        await asyncio.sleep(TICK)
        now = monotonic()
        for request in list(driver.requests.values()):
            request.check_clocks(now)
        fleet.remove_the_empty()
        for found in status.unmeetable():
            if (found.slo_class, found.slo) not in warned:
                warned.add((found.slo_class, found.slo))
                log.warning(
                    "Class %s cannot meet its %s SLO of %.0f ms: an idle backend takes %.0f ms",
                    *(found.slo_class, found.slo.upper(), found.wanted * 1e3, found.possible * 1e3),
                )
        before, broken = broken, set(driver.scheduler.view.links.broken(now))
        for source, target in broken - before:
            log.warning(
                "KV transfers from %s to %s fail; pinning until the next try", source, target
            )
