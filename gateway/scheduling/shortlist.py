"""The backends that are ready for a prefill, found without looking at all of a large fleet."""

from heapq import heappop, heappush
from itertools import count, islice

from gateway.scheduling.backend import Backend
from gateway.scheduling.ledger import FEW
from gateway.scheduling.types import Role
from gateway.scheduling.view import FleetView

# A backend that is not ready when it was due is looked at again after this long.
_LOOK_AGAIN = 0.01


class Shortlist:
    def __init__(self, view: FleetView) -> None:
        self._ledger = view.ledger
        self._open: dict[Role, dict[Backend, None]] = {role: {} for role in Role}
        self._opening: list[tuple[float, int, Backend]] = []
        self._order = count()

    def refresh(self) -> None:
        """Roles, drains and health have changed without a word from the ledger."""
        self._opening.clear()
        self._ledger.stirred.update(dict.fromkeys(self._ledger.usable))

    def open_backends(self, limit: float, now: float) -> list[Backend]:
        """All of them in a small fleet. In a large one, a few of each role, in turn."""
        ledger = self._ledger
        if len(ledger.usable) <= FEW:
            ledger.stirred.clear()
            return [b for b in ledger.usable if b.is_open(limit, now)]
        while self._opening and self._opening[0][0] <= now:
            ledger.stirred[heappop(self._opening)[2]] = None
        for backend in ledger.stirred:
            self._file(backend, limit, now)
        ledger.stirred.clear()
        found = []
        for role, line in self._open.items():
            for backend in list(islice(line, FEW // 4)):
                del line[backend]
                if backend.usable and backend.role is role and backend.is_open(limit, now):
                    line[backend] = None
                    found.append(backend)
        return found

    def _file(self, backend: Backend, limit: float, now: float) -> None:
        if backend.is_open(limit, now):
            self._open[backend.role].setdefault(backend)
        else:
            self._open[backend.role].pop(backend, None)
            wait = max(backend.backlog(now) - min(limit, backend.full_step()), _LOOK_AGAIN)
            heappush(self._opening, (now + wait, next(self._order), backend))
