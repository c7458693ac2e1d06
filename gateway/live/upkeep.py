"""The sweep that is made on a timer, away from the path of any token."""

import logging
from math import inf
from time import monotonic

from gateway.http.patience import PAUSE
from gateway.live.cluster import Cluster

TICK = 0.25
_SWEEPS_PER_JUDGEMENT = 4

log = logging.getLogger(__name__)


class Upkeep:
    """One sweep over the requests' timeouts costs less than a timer for every token."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._sweeps, self._due = cluster, 0, inf
        self._warned: set[tuple[str, str, str]] = set()
        self._broken: set[tuple[str, str]] = set()

    def sweep(self) -> None:
        now, broken = monotonic(), set()
        late, self._due = now - self._due, now + TICK
        paused = late if late > PAUSE else 0.0
        self._sweeps += 1
        for check_clocks in list(self._cluster.unscheduled):
            check_clocks(now, paused)
        for fleet in list(self._cluster.fleets.values()):
            fleet.check_clocks(now, paused)
            broken.update(fleet.scheduler.broken_links(now))
            for found in fleet.unmeetable() if self._sweeps % _SWEEPS_PER_JUDGEMENT == 0 else ():
                if (key := (fleet.name, found.slo_class, found.slo)) not in self._warned:
                    self._warned.add(key)
                    log.warning(
                        "Class %s cannot meet its %s SLO of %.0f ms: an idle backend takes %.0f ms",
                        *(found.slo_class, found.slo.upper()),
                        *(found.wanted * 1e3, found.possible * 1e3),
                    )
        for pair in broken - self._broken:
            log.warning("KV transfers from %s to %s fail; pinning until the next try", *pair)
        self._broken = broken
        self._cluster.tidy()
