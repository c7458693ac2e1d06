"""Fits a profile to a user's own idle backend, from a few dozen timed requests."""

import asyncio
from dataclasses import replace
from statistics import median
from uuid import uuid4

import numpy

from gateway.backends.dialects import discover
from gateway.config import BackendSettings
from gateway.errors import UsageError
from gateway.lab.bench.prompts import Prompts
from gateway.lab.bench.stream import TimedStream
from gateway.lab.bench.target import Target
from gateway.lab.hardware.least_squares import least_squares
from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.progress import ProgressLine
from gateway.lab.workloads.base import Request

_DECODE_TOKENS = 48
# Prompts stop growing once one takes this long.
_LONG_ENOUGH = 3.0


async def fit_profile(target: Target, progress: ProgressLine) -> Profile:
    await target.prepare()
    facts = await discover(target.client, BackendSettings(url=target.url, transfer="none"), rank=0)
    model = target.calling.model or next(iter(facts.models))
    listed_context = facts.max_model_len(model) if model in facts.models else None
    context, kv_tokens = listed_context or 8192, facts.kv_tokens or A100.kv_tokens
    notes = tuple(
        f"The server does not report {key}, so its value is a placeholder: set it."
        for key, size in (("max_model_len", listed_context), ("kv_tokens", facts.kv_tokens))
        if not size
    )

    async def timed(prompt: int, output: int, salt: str = "") -> TimedStream:
        prompts = Prompts(salt or uuid4().hex, target.overhead, target.calling.chat)
        stream = await target.call(prompts.fields(0, Request(prompt, output)), output)
        if stream.error:
            raise UsageError(f"{target.url}: a request failed: {stream.error}")
        return stream

    prefills: list[tuple[int, float]] = []
    for length in (256, 512, 1024, 2048, 4096, 8192, 16384):
        if length + 2 * _DECODE_TOKENS > min(context, kv_tokens // 4):
            break
        progress.show(f"timing prefills of {length} tokens")
        streams = [await timed(length, 1) for _ in range(3)]
        prefills.append((length, 1000 * median(s.first - s.sent for s in streams)))
        if len(prefills) > 2 and prefills[-1][1] > 1000 * _LONG_ENOUGH:
            break
    if len(prefills) < 3:
        raise UsageError(f"{target.url}: its context or its KV cache is too small to time")

    decodes: list[tuple[int, int, float]] = []
    longest = prefills[-1][0]
    for sequences, length in ((1, 64), (4, 64), (16, 64), (1, longest), (4, longest)):
        progress.show(f"timing {sequences} decodes at {length} tokens")
        # The prompts are cached first, so that no prefill runs beside the decodes.
        salts = [uuid4().hex for _ in range(sequences)]
        await asyncio.gather(*(timed(length, 1, salt) for salt in salts))
        together = await asyncio.gather(*(timed(length, _DECODE_TOKENS, salt) for salt in salts))
        decodes.append((sequences, sequences * length, 1000 * min(s.tpot for s in together)))
    fitted = profile_from_times(model, prefills, decodes)
    return replace(fitted, kv_tokens=kv_tokens, max_model_len=context, notes=notes)


def profile_from_times(
    name: str, prefills: list[tuple[int, float]], decodes: list[tuple[int, int, float]]
) -> Profile:
    """`prefills` are (tokens, ms) and `decodes` are (sequences, KV tokens, ms a step)."""
    _, token, attention = _fit([(1, n, n * n / 2) for n, _ in prefills], [ms for _, ms in prefills])
    bare = decodes[0][2]
    # From outside, a step's fixed cost cannot be split; this is the usual share.
    weights = 0.8 * bare
    rest = [ms - (weights**2 + (token * n) ** 2) ** 0.5 for n, _, ms in decodes]
    overhead, sequence, reading = _fit([(1, n, kv) for n, kv, _ in decodes], rest, relative=False)
    sizes = A100.kv_tokens, A100.kv_bytes_per_token
    return Profile(name, overhead, weights, max(token, 1e-6), sequence, attention, reading, *sizes)


def _fit(rows: list[tuple[float, ...]], times: list[float], relative: bool = True) -> list[float]:
    scale = 1 / numpy.array(times) if relative else numpy.ones(len(times))
    x, y = numpy.array(rows, dtype=float) * scale[:, None], numpy.array(times) * scale
    return [float(weight) for weight in least_squares(x, y)]
