"""The built-in workloads, which need no file."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import exp, log
from random import Random
from statistics import NormalDist, fmean

from gateway.lab.hardware.profile import A100
from gateway.lab.workloads.base import (
    TOOL_CALL_TOKENS,
    Drawn,
    Request,
    Segment,
    Session,
    Shifting,
    Workload,
    mix,
    poisson,
)
from gateway.lab.workloads.coding_agents import coding_agents
from gateway.lab.workloads.sessions import SessionWorkload
from gateway.scheduling.types import Slo

Lengths = Callable[[Random], int]


def slo(name: str, ttft: float, tpot_ms: float) -> Slo:
    return Slo(name, ttft, tpot_ms / 1000)


@cache
def lognormal(mean: float, sigma: float, low: int, high: int) -> Lengths:
    """Lognormal lengths, clipped to a range, whose mean after clipping is `mean`."""
    quantiles = [NormalDist().inv_cdf((i + 0.5) / 400) for i in range(400)]
    mu = log(mean)
    for _ in range(25):
        mu += log(mean / fmean([min(max(exp(mu + sigma * z), low), high) for z in quantiles]))
    return lambda random: min(max(round(random.lognormvariate(mu, sigma)), low), high)


def independent(name: str, prompts: Lengths, outputs: Lengths, target: Slo) -> Drawn:
    return Drawn(name, lambda random: Request(prompts(random), outputs(random), slo=target))


def chat(target: Slo | None = None) -> Drawn:
    prompts, outputs = lognormal(660, 1.5, 4, 2048), lognormal(257, 1.1, 2, 1024)
    return independent("chat", prompts, outputs, target or slo("chat", 1, 100))


def summaries(target: Slo | None = None, outputs: Lengths | None = None) -> Drawn:
    prompts, outputs = lognormal(7300, 0.55, 500, 16384), outputs or lognormal(201, 0.6, 10, 1000)
    return independent("summaries", prompts, outputs, target or slo("summaries", 6, 50))


def code(target: Slo | None = None) -> Drawn:
    prompts, outputs = lognormal(2000, 1.0, 16, 7500), lognormal(28, 1.0, 4, 1000)
    return independent("code", prompts, outputs, target or slo("code", 3, 80))


def reasoning(target: Slo | None = None) -> Drawn:
    prompts, outputs = lognormal(500, 0.8, 32, 4000), lognormal(3000, 0.7, 200, 16000)
    return independent("reasoning", prompts, outputs, target or slo("reasoning", 3, 60))


def long_prompts(target: Slo | None = None) -> Drawn:
    prompts, outputs = lognormal(60_000, 0.45, 32_000, 128_000), lognormal(300, 0.6, 20, 1500)
    return independent("long-prompts", prompts, outputs, target or slo("long", 60, 100))


class Agents(Workload):
    """Conversations that share a few system prompts; each turn adds the last answer and more."""

    SYSTEM_PROMPTS, SYSTEM_TOKENS, TURN_TOKENS = 4, 2000, 500

    def __init__(self, target: Slo | None = None, tools: bool = False) -> None:
        self.name = "tool-agents" if tools else "agents"
        self._slo, self._tools = target or slo("agent", 2, 50), tools

    def sample(self, rate: float, count: int, seed: int) -> list[Request]:
        random = Random(seed)
        conversations: list[list[Request]] = []
        left = count
        while left:
            conversations.append(self._conversation(random, min(random.randint(6, 14), left)))
            left -= len(conversations[-1])
        starts = poisson([c[0] for c in conversations], rate * len(conversations) / count, random)
        requests: list[Request] = []
        for first, conversation in zip(starts, conversations, strict=True):
            requests.append(first)
            for turn in conversation[1:]:
                requests.append(replace(turn, follows=len(requests) - 1))
        return requests

    def sessions(self) -> list[Session]:
        random = Random(0)
        turns = [self._conversation(random, random.randint(6, 14)) for _ in range(200)]
        return [Session(tuple(conversation)) for conversation in turns]

    def _conversation(self, random: Random, turns: int) -> list[Request]:
        history: list[Segment] = [(random.randrange(self.SYSTEM_PROMPTS), self.SYSTEM_TOKENS)]
        outputs = lognormal(200, 0.7, 20, 1000)
        conversation: list[Request] = []
        for _ in range(turns):
            history.append((random.getrandbits(60), self.TURN_TOKENS))
            answer, output = random.getrandbits(60), outputs(random)
            conversation.append(
                Request(
                    prompt=sum(length for _, length in history),
                    output=output,
                    at=random.uniform(1, 5),
                    slo=self._slo,
                    segments=tuple(history),
                    answer_segment=answer,
                    tool_call_tokens=min(output, TOOL_CALL_TOKENS) if self._tools else 0,
                    added=self.TURN_TOKENS + history[-2][1] if conversation else None,
                )
            )
            history.append((answer, output))
        return conversation


def _mixed() -> Workload:
    return mix("mixed", [(0.5, chat()), (0.3, code()), (0.2, summaries(slo("summaries", 10, 50)))])


def _shifting() -> Workload:
    return Shifting("shifting", [chat(), summaries(), code(), chat(slo("fast-chat", 5, 35))], A100)


BUILT_IN: dict[str, Callable[[], Workload]] = {
    "chat": chat,
    "summaries": summaries,
    "code": code,
    "agents": Agents,
    "tool-agents": lambda: Agents(tools=True),
    "coding-agents": lambda: SessionWorkload("coding-agents", coding_agents()),
    "reasoning": reasoning,
    "long-prompts": long_prompts,
    "mixed": _mixed,
    "shifting": _shifting,
}
