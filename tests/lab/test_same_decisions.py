"""The simulator decides as a real gateway on emulators does, for each kind of request."""

import asyncio
from dataclasses import dataclass, replace
from itertools import cycle, groupby, starmap

import pytest

from gateway.lab.bench.prompts import Prompts
from gateway.lab.hardware.profile import A100
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import Request
from gateway.scheduling.decisions import Move
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import Slo
from tests.support.stack import BLOCK_SIZE

pytestmark = pytest.mark.virtual_time

TTFT = 20.0
KINDS = {
    "streamed": {},
    "whole": {"streamed": False},
    "tools": {"tool_call_tokens": 1},
    "tools, whole": {"tool_call_tokens": 1, "streamed": False},
    "image": {"has_media": True},
    "image, whole": {"has_media": True, "streamed": False},
    "schema": {"has_schema": True},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


class Decided:
    """What the scheduler has decided for each job, in the order of their arrival."""

    def __init__(self, monkeypatch):
        # Idle backends tie, so they are numbered in the order of their first use.
        self.backends, self._jobs = [], {}
        arrived, decide = Scheduler.arrived, Scheduler.decide

        def note_arrival(scheduler, job, now):
            self._jobs[job] = []
            arrived(scheduler, job, now)

        def note_decisions(scheduler, now):
            decisions = decide(scheduler, now)
            for decision in decisions:
                self._jobs[decision.job] += self._in_words(decision)
            return decisions

        monkeypatch.setattr(Scheduler, "arrived", note_arrival)
        monkeypatch.setattr(Scheduler, "decide", note_decisions)

    def take(self):
        """A run of slices counts once, since their sizes depend on milliseconds."""
        jobs, self._jobs, self.backends = self._jobs, {}, []
        return [[words for words, _ in groupby(noted)] for noted in jobs.values()]

    def _in_words(self, decision):
        if isinstance(decision, Move):
            return [f"move to {self._number(decision.target)}"]
        pull = [f"pull from {self._number(decision.pull_from)}"] if decision.pull_from else []
        what = "slices" if decision.slice_end else "hand-off" if decision.hand_off else "pin"
        return [*pull, f"{what} on {self._number(decision.backend)}"]

    def _number(self, backend):
        if backend not in self.backends:
            self.backends.append(backend)
        return self.backends.index(backend)


def body_of(request, prompt):
    body = {"model": "emulated", "stream": request.streamed, "temperature": 0} | prompt
    body |= {"max_tokens": request.output, "ignore_eos": True}
    if request.tool_call_tokens:
        body["tools"] = [{"type": "function", "function": {"name": "look"}}]
    if request.has_schema:
        body["response_format"] = {"type": "json_object"}
    if request.has_media:
        image = {"type": "image_url", "image_url": {"url": "file:photo.png"}}
        first = body["messages"][0]
        first["content"] = [image, {"type": "text", "text": first["content"]}]
    return body


@dataclass
class Scenario:
    requests: list[Request]
    # The first is prefill-heavy.
    backends: int = 2
    connector: str | None = "nixl"
    tpot: float = 0.04
    # When the backend that was used first is drained.
    drain_at: float | None = None


async def play_live(stack, scenario, decided):
    options = {"profile": A100, "connector": scenario.connector}
    urls = [(await stack.backend(**options)).url for _ in range(scenario.backends)]
    await stack.start_gateway(
        [{"url": url, "role": "decode" if n else "prefill"} for n, url in enumerate(urls)],
        classes={"chat": {"ttft": f"{TTFT}s", "tpot": f"{scenario.tpot}s"}},
        timeouts={"probe_interval": "1s"},
    )
    await asyncio.sleep(2)  # The backends answer their probes.

    async def send(index, request):
        await asyncio.sleep(request.at)
        prompt = Prompts("", 0, chat=True).fields(index, request)
        assert (await stack.post(body_of(request, prompt))).is_success

    async def drain():
        if scenario.drain_at:
            await asyncio.sleep(scenario.drain_at)
            assert (await stack.admin("POST", f"/backends/{decided.backends[0]}/drain")).is_success

    await asyncio.gather(drain(), *starmap(send, enumerate(scenario.requests)))


def simulate(scenario, decided):
    def drain(now):
        simulator.scheduler.drain_changed(decided.backends[0], True)

    deployment = Deployment("taichi", prefillers=1, connector=bool(scenario.connector))
    fleet = [A100] * scenario.backends
    simulator = Simulator(fleet, deployment, tells_limits=False, block_size=BLOCK_SIZE)
    if scenario.drain_at:
        simulator.call_at(scenario.drain_at, drain)
    assert not any(outcome.error for outcome in simulator.run(scenario.requests).outcomes)


@pytest.fixture
def play(stack, monkeypatch):
    async def both_ways(scenario, *kinds):
        """The requests take those kinds in turn. Returns what both decided for each."""
        slo, decided = Slo("chat", TTFT, scenario.tpot), Decided(monkeypatch)
        scenario.requests = [
            replace(request, slo=slo, **KINDS[kind])
            for request, kind in zip(scenario.requests, cycle(kinds))
        ]
        await play_live(stack, scenario, decided)
        live = decided.take()
        simulate(scenario, decided)
        assert decided.take() == live
        return live

    return both_ways


@each_kind
async def test_pins_and_hand_offs(play, kind):
    (decided,) = await play(Scenario([Request(3000, 20)]), kind)
    assert decided == ["pin on 0" if "image" in kind else "hand-off on 0"]


@each_kind
async def test_slices_beside_an_answer_whose_tokens_are_seen(play, kind):
    answer, long_prompt = Request(50, 120), Request(5000, 4, at=0.3)
    _, decided = await play(Scenario([answer, long_prompt], backends=1, connector=None), kind)
    # An answer that is not streamed has its TTFT SLO to spend too, which pays for the whole prompt.
    assert ("slices on 0" in decided) == (kind in ("streamed", "tools", "schema"))


@each_kind
async def test_moves_off_a_drained_backend(play, kind):
    (decided,) = await play(Scenario([Request(200, 120)], tpot=1, drain_at=0.8), kind)
    assert ("move to 1" in decided) == (kind in ("streamed", "whole", "tools"))


@each_kind
async def test_pulls_from_a_drained_backend(play, kind):
    first = Request(4000, 4, segments=((1, 4000),), session="s")
    second = Request(4200, 4, at=3, segments=((1, 4000), (2, 200)), session="s")
    _, decided = await play(Scenario([first, second], tpot=1, drain_at=2), kind)
    assert ("pull from 0" in decided) == ("image" not in kind)


async def test_all_kinds_beside_each_other(play):
    requests = [Request(600 + 500 * (n % 3), 40, at=0.5 * n) for n in range(3 * len(KINDS))]
    decided = await play(Scenario(requests, tpot=0.1), *KINDS)
    assert {"pin on 0", "hand-off on 0"} <= {words for each in decided for words in each}
