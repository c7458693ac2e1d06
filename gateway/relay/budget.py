"""Keeps retries from multiplying an outage."""

# Beyond each request's first failover, the fleet gets a retry for every five requests.
_EARNED, _MOST = 0.2, 20.0


class RetryBudget:
    def __init__(self) -> None:
        self._left = _MOST

    def earn(self) -> None:
        self._left = min(self._left + _EARNED, _MOST)

    def spend(self) -> bool:
        enough = self._left >= 1
        self._left -= enough
        return enough
