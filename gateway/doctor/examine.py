"""Runs every check. Those that time a backend go one at a time, lest they disturb each other."""

import asyncio
from collections.abc import AsyncIterator

from gateway.config import Settings
from gateway.doctor import (
    agreement,
    buffering,
    chunk,
    cuts,
    exposure,
    offload,
    otlp,
    reach,
    redis,
    slos,
    transfer,
)
from gateway.doctor.findings import Finding
from gateway.doctor.reached import Reached


async def examine(
    settings: Settings, through: str | None, client_key: str | None
) -> AsyncIterator[list[Finding]]:
    findings, backends = await reach.check(settings)
    yield findings
    by_name: dict[str, list[Reached]] = {}
    for reached in backends:
        by_name.setdefault(reached.server.facts.fleet_name, []).append(reached)
    fleets = list(by_name.values())
    try:
        yield await agreement.check(settings, fleets)
        for fleet in fleets:
            yield await transfer.check(settings, fleet) + cuts.check(settings, fleet)
            for reached in fleet:
                yield [await chunk.check(reached), *await offload.check(reached)]
            yield slos.check(settings, fleet)
        yield [await redis.check(settings), await asyncio.to_thread(otlp.check)]
        yield [
            await buffering.check(through, client_key, backends),
            *await exposure.check(settings, fleets),
        ]
    finally:
        for reached in backends:
            reached.server.close()
