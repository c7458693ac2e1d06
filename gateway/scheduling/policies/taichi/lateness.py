"""Whether the fleet keeps up, judged by the share of recent arrivals that became late."""

from gateway.scheduling import thresholds as tuned


class Lateness:
    def __init__(self) -> None:
        self._lately = self._for_long = 0.0
        # It grows from the short memory to the long one, so that a start in overload soon shows.
        self._memory = tuned.LATE_MEMORY

    def arrived(self) -> None:
        self._memory = min(self._memory + 1, tuned.LONG_LATE_MEMORY)
        self._lately -= self._lately / tuned.LATE_MEMORY
        self._for_long -= self._for_long / self._memory

    def became_late(self) -> None:
        self._lately += 1 / tuned.LATE_MEMORY
        self._for_long += 1 / self._memory

    @property
    def has_capacity(self) -> bool:
        """It is below its goodput, so a burst's late requests can go first and soon be rid of."""
        return self._for_long < tuned.FEW_LATE

    @property
    def keeps_up(self) -> bool:
        return self.has_capacity or self._lately < tuned.FEW_LATE
