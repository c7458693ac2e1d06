"""How long each model has had no backend, and so how long its clients are told to wait."""

from dataclasses import replace

from gateway.errors import Refusal
from gateway.live.catalog import Catalog
from gateway.scheduling.types import LONGEST_RETRY_AFTER

# So each wait is three times the last, and a client's five retries outlast a restart of vLLM.
_WAIT_PER_SECOND_DOWN = 2


class Outages:
    def __init__(self) -> None:
        # By model. The empty name is for a request whose model is not known: all are down.
        self._since: dict[str, float] = {}

    def look(self, catalog: Catalog, now: float) -> None:
        served = {"": False}
        for model in [model for models in catalog.by_name.values() for model in models]:
            if model.fleet.scheduler.slots(model.fleet.serving[model.name]):
                served[""] = served[model.name] = True
            served.setdefault(model.name, False)
        self._since = {name: self._since.get(name, now) for name in served if not served[name]}

    def with_wait(self, refusal: Refusal, model: str, now: float) -> Refusal:
        if refusal.code != "no_backend" or model not in self._since:
            return refusal
        wait = (refusal.retry_after or 0) + _WAIT_PER_SECOND_DOWN * (now - self._since[model])
        return replace(refusal, retry_after=min(wait, LONGEST_RETRY_AFTER))
