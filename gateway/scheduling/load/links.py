"""Which pairs of backends can exchange KV now."""

from gateway.scheduling.load.backend import Backend

_FAILURES_TO_BREAK = 2
_FIRST_RETRY = 15.0
_LONGEST_RETRY = 300.0
# In place of a target: the source fails whatever the target is.
ANY_TARGET = ""


class Links:
    """A pair whose transfers keep failing is left alone, for longer after each further failure."""

    def __init__(self) -> None:
        # (source, target) -> (failures in a row, when to try again)
        self._failures: dict[tuple[str, str], tuple[int, float]] = {}

    def works(self, source: Backend, target: Backend, now: float) -> bool:
        if source is target or not (source.spec.exports and target.spec.imports):
            return False
        return source.spec.kv_group == target.spec.kv_group and (
            not self._failures or self._retry_at(source.name, target.name) <= now
        )

    def _retry_at(self, source: str, target: str) -> float:
        return max([self._failures.get((source, to), (0, 0.0))[1] for to in (target, ANY_TARGET)])

    def failed(self, source: str, target: str, now: float) -> None:
        count, retry_at = self._failures.get((source, target), (0, 0.0))
        if retry_at > now:
            return  # Transfers that were already under way are no new evidence.
        count += 1
        if count >= _FAILURES_TO_BREAK:
            doublings = min(count - _FAILURES_TO_BREAK, 10)
            retry_at = now + min(_FIRST_RETRY * 2**doublings, _LONGEST_RETRY)
        self._failures[source, target] = count, retry_at

    def succeeded(self, source: str, target: str) -> None:
        self._failures.pop((source, target), None)
        self._failures.pop((source, ANY_TARGET), None)

    def forget(self, name: str) -> None:
        self._failures = {pair: f for pair, f in self._failures.items() if name not in pair}

    def broken(self, backends: list[Backend], now: float) -> list[tuple[str, str]]:
        pairs: list[tuple[str, str]] = []
        for (source, target), (_, retry_at) in self._failures.items():
            if retry_at > now:
                targets = [target] if target else [b.name for b in backends if b.spec.imports]
                pairs += [(source, name) for name in targets if name != source]
        return list(dict.fromkeys(pairs))
