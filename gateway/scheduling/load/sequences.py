"""How many sequences a backend runs at once, learned from its reports where it does not say."""

from collections import deque

from gateway.scheduling.types import Load

_REPORTS = 300
# Stopping this often at one number, with more waiting, is no coincidence.
_STOPS = 3
# Until a limit shows, it is taken to be this far above the most that has run.
_HEADROOM = 1.5
# After this many reports without a stop, one sequence more is sent, to see whether it runs.
_TRY_MORE_AFTER = 30
# Above this share of KV, or with fewer decoding, sequences may wait for memory or for a prefill.
_KV_TO_SPARE, _MOSTLY_DECODING = 0.8, 0.9


class SequenceLimit:
    def __init__(self) -> None:
        # For each recent report: the sequences that ran, and whether others waited for a slot.
        self._recent: deque[tuple[int, bool]] = deque(maxlen=_REPORTS)
        self._most = self._since_stop = 0
        self._found: int | None = None

    def or_assumed(self, assumed: int) -> int:
        if self._found is None:
            return max(assumed, int(_HEADROOM * self._most))
        return self._found + (self._since_stop > _TRY_MORE_AFTER)

    def saw(self, load: Load, decoding: int) -> None:
        running = load.running or 0
        stopped = (
            load.waiting > load.deferred
            and (load.kv_usage or 0.0) < _KV_TO_SPARE
            and decoding >= _MOSTLY_DECODING * running > 0
        )
        self._recent.append((running, stopped))
        self._most = max(self._recent)[0]
        self._since_stop += 1
        if self._found is not None and running > self._found:
            self._found = None
        if stopped and running == self._most and self._recent.count((running, True)) >= _STOPS:
            self._found, self._since_stop = running, 0
