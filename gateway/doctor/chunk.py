"""Finds a backend's chunk size, by counting a running stream's steps during a long prefill."""

from itertools import pairwise
from math import log2
from statistics import median

from gateway.doctor.findings import Finding
from gateway.doctor.reached import CallFailed, Reached, Stream, TimedOut

_SHORT, _LONGEST, _STEPS_WANTED = 16, 32_768, 6
# A prefill of this many seconds outlasts any delay of the one behind it.
_LONG_ENOUGH, _MORE_TRIES = 1.0, 4


class _NoNeighbour(CallFailed):
    """With no stream beside the prefill, there are no steps to count."""


async def check(reached: Reached) -> Finding:
    """It also times the backend, for the check of SLOs."""
    server = reached.server
    try:
        await _time_alone(reached)
        if not server.facts.dialect.has_seams or server.facts.opaque:
            return Finding("skipped", "chunk", reached.name, "it is measured only on a single vLLM")
        tokens, steps = await _count_steps(reached)
    except CallFailed as error:
        detail = f"a trial completion failed: {error}"
        return Finding("warning", "chunk", reached.name, detail, _fix(error, reached))
    if steps < 2:
        return Finding("ok", "chunk", reached.name, f"at least {tokens * 2 // 3} tokens")
    # The count can be one out, and people choose powers of two.
    guess = tokens / steps
    power = 2 ** round(log2(guess))
    found = power if abs(tokens / power - steps) <= 1 else round(guess, -1)
    detail, given = f"about {found:.0f} tokens", server.settings.chunk_size
    if given and not 2 / 3 < given / found < 3 / 2:
        fix = "Set backends[].chunk_size to its --max-num-batched-tokens, or leave it out."
        return Finding(
            "warning", "chunk", reached.name, f"{detail}, but the config says {given}", fix
        )
    return Finding("ok", "chunk", reached.name, detail)


def _fix(error: CallFailed, reached: Reached) -> str:
    has_answered = bool(reached.prefills)
    if isinstance(error, TimedOut | _NoNeighbour) and has_answered:
        return (
            "It answers short prompts, but is busy, too slow for a long one, or runs one sequence "
            "at a time. Try again when it is idle, or set backends[].chunk_size yourself."
        )
    if isinstance(error, TimedOut):
        return (
            "It is busy, still warming up, or stuck. Read its log, and try again when it is idle."
        )
    if error.status in (400, 404, 501) and not has_answered:
        return "It does not take completions, which is right only if it serves an embedding model."
    return "Read the backend's log."


async def _time_alone(reached: Reached) -> None:
    # The first call may pay for loading or compiling.
    for tokens, output in ((_SHORT, 2), (_SHORT, 16), (min(512, reached.context // 2), 1)):
        with reached.stream(tokens, output) as stream:
            await stream.events(output + 2)
        if output == 16 and len(stream.times) > 3:
            reached.step_seconds = median(b - a for a, b in pairwise(stream.times))
        if output != 2:
            reached.prefills += ((tokens, stream.times[0] - stream.sent),)


async def _count_steps(reached: Reached) -> tuple[int, int]:
    most = min(reached.context - 8, _LONGEST)
    with reached.stream(_SHORT, reached.context - 2 * _SHORT) as neighbour:
        tokens = min(1024, most)
        while True:
            steps, is_sure = await _steps_of_second(reached, neighbour, tokens)
            if tokens == most or (is_sure and steps >= _STEPS_WANTED):
                break
            tokens = min(tokens * 4, most)
        # A gap between the two only ever adds steps.
        for _ in range(0 if is_sure else _MORE_TRIES):
            steps = min(steps, (await _steps_of_second(reached, neighbour, tokens))[0])
        return tokens, steps


async def _steps_of_second(reached: Reached, neighbour: Stream, tokens: int) -> tuple[int, bool]:
    """The steps between the ends of two prefills sent together, and whether they surely met.

    If the second is waiting when the first ends, its time to reach the engine does not count.
    A busy host makes that time long and uneven.
    """
    await neighbour.events(len(neighbour.times) + 2)
    with reached.stream(tokens, 1) as one, reached.stream(tokens, 1) as other:
        await one.events(1)
        await other.events(1)
    start, end = sorted([one.times[0], other.times[0]])
    await neighbour.events(len(neighbour.times) + 1)
    if neighbour.times[-1] < end and neighbour.done:
        raise _NoNeighbour(f"the stream beside a prompt of {tokens} tokens ended first")
    # The tokens of one step may arrive in any order.
    slack = (reached.step_seconds or 0) / 3
    steps = sum(start < time - slack <= end for time in neighbour.times)
    return steps, start - one.sent > _LONG_ENOUGH
