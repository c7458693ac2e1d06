"""Finds a backend's chunk size, by counting a running stream's steps during a long prefill."""

from itertools import pairwise
from math import log2
from statistics import median

from gateway.doctor.findings import Finding
from gateway.doctor.reached import CallFailed, Reached, TimedOut

_SHORT, _LONGEST, _STEPS_WANTED = 16, 32_768, 6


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
        return Finding("ok", "chunk", reached.name, f"at least {tokens} tokens")
    # The count can be one out, and people choose powers of two.
    guess = tokens / (steps - 0.5)
    power = 2 ** round(log2(guess))
    fits = tokens / (steps + 0.5) <= power <= tokens / max(steps - 1.5, 0.5)
    found = power if fits else round(guess, -1)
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

        async def steps_during(tokens: int) -> int:
            await neighbour.events(len(neighbour.times) + 2)
            with reached.stream(tokens, 1) as prefill:
                await prefill.events(1)
            # The two tokens of the last step may arrive in either order.
            end = prefill.times[0] + (reached.step_seconds or 0) / 3
            await neighbour.events(len(neighbour.times) + 1)
            if neighbour.times[-1] < prefill.times[0] and neighbour.done:
                raise _NoNeighbour(f"the stream beside a prompt of {tokens} tokens ended first")
            return sum(prefill.sent < time <= end for time in neighbour.times)

        overhead, tokens = await steps_during(_SHORT) - 1, min(1024, most)
        while (steps := await steps_during(tokens) - overhead) < _STEPS_WANTED and tokens < most:
            tokens = min(tokens * 4, most)
        return tokens, steps
