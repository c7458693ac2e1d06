"""The routes under /admin."""

import asyncio
import logging
from contextlib import suppress

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from gateway.api.headers import require_key
from gateway.api.replies import json_response
from gateway.config import BackendSettings, Settings, parse_duration, validate
from gateway.errors import Refusal, UsageError, bad_request
from gateway.live.fleet import Fleet
from gateway.live.status import Status
from gateway.state.base import SlackStore

LONGEST_WAIT = 3600.0
_POLL = 0.02

log = logging.getLogger(__name__)


def admin_routes(settings: Settings, fleet: Fleet, status: Status, store: SlackStore) -> APIRouter:
    async def authorise(request: Request) -> None:
        if settings.admin_key is None:
            raise Refusal(404, "The admin routes are off; --admin-key turns them on.", "not_found")
        require_key(request.headers, [settings.admin_key])

    def known(name: str) -> str:
        if name not in fleet.servers:
            names = ", ".join(list(fleet.servers)[:20])
            raise Refusal(404, f"No backend is named {name:.200}. There are: {names}.", "not_found")
        return name

    async def drain_report(name: str, wait: float) -> Response:
        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while (report := status.drain(name))["draining"] and not report["empty"]:
                    await asyncio.sleep(_POLL)
        fleet.remove_the_empty()
        report = status.drain(name)
        return json_response(report, 200 if report["empty"] else 202)

    router = APIRouter(prefix="/admin", dependencies=[Depends(authorise)])

    @router.get("/status")
    async def show_status() -> Response:
        state = {"policy": settings.policy, "state_degraded": store.degraded}
        return json_response(state | status.describe())

    @router.get("/slack")
    async def show_slack() -> Response:
        return json_response(await store.snapshots())

    @router.post("/backends")
    async def add(request: Request) -> Response:
        try:
            backend = validate(BackendSettings, msgspec.json.decode(await request.body()))
        except (UsageError, msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise bad_request(str(error)) from None
        server = fleet.add(backend)
        log.info("Added %s", server.name)
        await asyncio.wait([server.check()], timeout=settings.timeouts.probe)
        return json_response(status.backend(known(server.name)), 201)

    @router.post("/backends/{name}/drain")
    async def drain(name: str, wait: str = "0") -> Response:
        seconds = _seconds(wait)
        fleet.set_draining(known(name), True)
        log.info("Draining %s", name)
        return await drain_report(name, seconds)

    @router.get("/backends/{name}/drain")
    async def show_drain(name: str, wait: str = "0") -> Response:
        return await drain_report(known(name), _seconds(wait))

    @router.post("/backends/{name}/undrain")
    async def undrain(name: str) -> Response:
        fleet.set_draining(known(name), False)
        log.info("No longer draining %s", name)
        return json_response(status.backend(name))

    @router.delete("/backends/{name}")
    async def remove(name: str, wait: str = "0") -> Response:
        seconds = _seconds(wait)
        fleet.remove_when_empty(known(name))
        log.info("Removing %s once it is empty", name)
        return await drain_report(name, seconds)

    return router


def _seconds(wait: str) -> float:
    try:
        digits = wait.isascii() and wait.isdigit()
        return min(float(wait) if digits else parse_duration(wait), LONGEST_WAIT)
    except ValueError as error:
        raise bad_request(f"wait {error}.", "wait") from None
