"""The requests that have ended on this replica, as far back as a fixed amount of memory allows."""

from collections import deque

from gateway.dashboard.entries import Entry, Result

_MIB = 2**20
# Each has room of its own, so that a miss outlasts the many requests that went well.
BYTES_KEPT = {
    Result.MISSED: 16 * _MIB,
    Result.MET: 8 * _MIB,
    Result.FAILED: 2 * _MIB,
    Result.REFUSED: 4 * _MIB,
    Result.LEFT: 2 * _MIB,
}


class Archive:
    def __init__(self) -> None:
        # Every request that has ended here since then is kept.
        self.complete_since = dict.fromkeys(BYTES_KEPT, 0.0)
        self._kept = {result: deque[Entry]() for result in BYTES_KEPT}
        self._room = dict(BYTES_KEPT)

    def add(self, entry: Entry) -> None:
        result, kept = entry.result, self._kept[entry.result]
        kept.append(entry)
        self._room[result] -= entry.size
        while self._room[result] < 0:
            oldest = kept.popleft()
            self._room[result] += oldest.size
            self.complete_since[result] = oldest.ended

    def entries(self) -> list[Entry]:
        return [entry for kept in self._kept.values() for entry in kept]
