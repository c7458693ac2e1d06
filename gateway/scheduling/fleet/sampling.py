"""In a large fleet a decision looks only at a sample, so that its cost has a bound."""

from heapq import heappop, heappush
from itertools import count, islice

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.load.ledger import Ledger
from gateway.scheduling.types import Role

# A backend that is not ready when it was due is looked at again after this long.
_LOOK_AGAIN = 0.01


class Sampler:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._turn = ledger, 0
        self.decoders: list[Backend] = []
        self._open: dict[Role, dict[Backend, None]] = {role: {} for role in Role}
        self._opening: list[tuple[float, int, Backend]] = []
        self._order = count()

    @property
    def is_large(self) -> bool:
        return len(self._ledger.usable) > tuned.FEW

    def sample(self, backends: list[Backend], size: int = tuned.FEW // 2) -> list[Backend]:
        if len(backends) <= size or not self.is_large:
            return backends
        self._turn = start = (self._turn + size) % len(backends)
        return backends[start : start + size] + backends[: max(start + size - len(backends), 0)]

    def refresh(self) -> None:
        """Roles, drains and health have changed without a word from the ledger."""
        self.decoders = [b for b in self._ledger.usable if b.role is Role.DECODE]
        self._opening.clear()
        self._ledger.stirred.update(dict.fromkeys(self._ledger.usable))

    def open_backends(self, limit: float, now: float) -> list[Backend]:
        """All of them in a small fleet. In a large one, a few of each role, in turn."""
        ledger = self._ledger
        if not self.is_large:
            ledger.stirred.clear()
            return [b for b in ledger.usable if b.is_open(limit, now)]
        while self._opening and self._opening[0][0] <= now:
            ledger.stirred[heappop(self._opening)[2]] = None
        for backend in ledger.stirred:
            self._file(backend, limit, now)
        ledger.stirred.clear()
        found = []
        for role, line in self._open.items():
            for backend in list(islice(line, tuned.FEW // 4)):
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
            opens_at = backend.lead() + min(limit, backend.full_step())
            wait = max(backend.backlog(now) - opens_at, _LOOK_AGAIN)
            heappush(self._opening, (now + wait, next(self._order), backend))
