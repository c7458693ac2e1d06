"""One side of the demo: a gateway with one policy, four emulated backends, and its load."""

import socket
from itertools import count

from gateway.app.gateway import Gateway
from gateway.config import Settings, validate
from gateway.lab.bench.load import Sender
from gateway.lab.bench.target import Calling, Target
from gateway.lab.outcomes import Outcome
from gateway.lab.processes import Processes
from gateway.lab.traffic import Script
from gateway.lab.workloads import synthetic
from gateway.telemetry.spans import provider_from_environment

ROLES = ("prefill", "prefill", "decode", "decode")
WORKLOAD = synthetic.BUILT_IN["mixed"]()
_ROUND_SECONDS = 1800.0
_EMULATE = ("emulate", "--exit-with-parent")


class Side:
    def __init__(
        self,
        label: str,
        policy: str,
        listener: socket.socket,
        processes: Processes,
        admin_key: str,
        folder: str,
    ) -> None:
        self.label, self.listener, self._processes = label, listener, processes
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.backends = [processes.start(*_EMULATE) for _ in ROLES]
        self._sender: Sender | None = None
        slos = {r.slo for r in WORKLOAD.sample(1.0, 200, 0)}
        self._classes = {s.name: {"ttft": f"{s.ttft}s", "tpot": f"{s.tpot}s"} for s in slos}
        backends = [
            {"url": url, "role": role, "name": f"emulated-{number}"}
            for number, (url, role) in enumerate(zip(self.backends, ROLES, strict=True), 1)
        ]
        values = {"policy": policy, "backends": backends, "classes": self._classes}
        values |= {"tokenizer": "none", "admin_key": admin_key, "warm_up": "5s"}
        values["batches"] = {"store": f"{folder}/{policy}"}
        settings = validate(Settings, values | {"timeouts": {"shutdown": "2s"}})
        self.gateway = Gateway(settings, provider_from_environment())

    @property
    def outcomes(self) -> list[Outcome]:
        return self._sender.outcomes if self._sender else []

    @property
    def moved(self) -> int:
        """Answers that went on elsewhere because of a drain or a failure."""
        (family,) = self.gateway.metrics.moves.collect()
        totals = [s for s in family.samples if s.name.endswith("_total")]
        return int(sum(s.value for s in totals if s.labels["reason"] in ("drain", "failover")))

    async def bear(self, rate: float, seconds: float | None) -> None:
        target = Target(self.url, Calling(classes=tuple(self._classes)))
        await target.prepare()
        for seed in count() if seconds is None else (0,):
            requests = WORKLOAD.sample(
                rate, max(round(rate * (seconds or _ROUND_SECONDS)), 1), seed
            )
            self._sender = Sender(target, Script(requests))
            await self._sender.run()

    def kill(self, index: int) -> None:
        if self.backends[index] in self._processes.children:
            self._processes.kill(self.backends[index])

    def drain(self, index: int) -> None:
        self.gateway.membership.drain(f"emulated-{index + 1}")

    def back(self, index: int) -> None:
        if (url := self.backends[index]) not in self._processes.children:
            self._processes.start(*_EMULATE, port=int(url.rpartition(":")[2]))
        self.gateway.membership.undrain(f"emulated-{index + 1}")
