"""Synthetic coding-agent sessions, with the proportions of recorded ones."""

from collections.abc import Iterator
from functools import cache
from itertools import count
from math import log
from random import Random

from gateway.lab.workloads.base import TOOL_CALL_TOKENS, Request, Segment, Session
from gateway.lab.workloads.sessions import COMMON
from gateway.scheduling.types import Slo

SLO = Slo("coding-agent", 10.0, 0.050)
# The start of a client's tools, which all of its sessions have.
COMMON_TOKENS = 8192
_SESSIONS = 300
# A client compacts its context into a summary when it gets this long.
_COMPACTS_AT = 240_000


def agent_turn(segments: tuple[Segment, ...], output: int, think: float, added: int) -> Request:
    prompt, call = sum([length for _, length in segments]), min(output, TOOL_CALL_TOKENS)
    return Request(
        prompt, output, think, slo=SLO, segments=segments, tool_call_tokens=call, added=added
    )


@cache
def coding_agents() -> list[Session]:
    random, names = Random(0), count(COMMON + 1)
    return [_session(random, names) for _ in range(_SESSIONS)]


def _draw(random: Random, median: float, sigma: float, most: int) -> int:
    return min(max(round(random.lognormvariate(log(median), sigma)), 1), most)


def _session(random: Random, names: Iterator[int]) -> Session:
    # Two in five are resumed, or start by reading much.
    first = _draw(random, 75_000, 0.5, 200_000) if random.random() < 0.4 else 11_000
    opening = (COMMON, COMMON_TOKENS), (next(names), first)
    turns = _turns(random, names, opening, _draw(random, 48, 0.95, 400))
    tools = next(names), 8000
    subagents = [
        (after, Session(_turns(random, names, (tools, (next(names), 2500)), 10, pace=0.3)))
        for after in range(1, len(turns))
        if random.random() < 0.001
    ]
    return Session(turns, tuple(subagents))


def _turns(
    random: Random, names: Iterator[int], opening: tuple[Segment, ...], most: int, pace: float = 1
) -> tuple[Request, ...]:
    turns: list[Request] = []
    segments, added = opening, opening[-1][1]
    for _ in range(most):
        # A tool takes seconds, and a person minutes.
        median, sigma = (8, 0.75) if random.random() < 0.75 else (110, 1.6)
        think = pace * random.lognormvariate(log(median), sigma)
        turns.append(agent_turn(segments, _draw(random, 240, 1.05, 16_000), think, added))
        added = _draw(random, 700, 1.35, 60_000)
        if turns[-1].prompt + added > _COMPACTS_AT:
            segments, added = opening[:1], 25_000
        elif random.random() < 0.015:
            # The client has rewritten something early, such as its system prompt.
            segments, added = opening[:1], turns[-1].prompt - opening[0][1] + added
        segments += ((next(names), added),)
    return tuple(turns)
