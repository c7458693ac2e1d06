"""The routes under /admin."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from time import time
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from gateway.api.replies import json_response
from gateway.api.shared import ApiState
from gateway.config.values import parse_duration
from gateway.errors import Refusal, bad_request
from gateway.http.uploads import declared_size, read_upload
from gateway.http.wire import WIRE
from gateway.live.membership import Membership
from gateway.live.status import Status
from gateway.telemetry.record import AdminRecord

LONGEST_WAIT = 3600.0
_BODY_BYTES = 64 * 1024
_POLL = 0.02
_ENDS = ("empty", "no_sessions")
# Another replica may start a request there before it hears of the drain.
_NEWS_TRAVELS = 0.25

log = logging.getLogger(__name__)


def admin_routes(
    api: ApiState,
    status: Status,
    membership: Membership,
    on_action: Callable[[AdminRecord], None],
) -> APIRouter:
    services, cluster = api.services, api.services.cluster

    async def authorise(request: Request) -> None:
        api.keys.require_admin(request.headers)

    def known(name: str) -> str:
        if not cluster.named(name):
            names = ", ".join(list(cluster.servers)[:20])
            raise Refusal(404, f"No backend is named {name:.200}. There are: {names}.", "not_found")
        return name

    def record(action: str, name: str, request: Request) -> None:
        client = request.client.host if request.client else ""
        log.info("Admin at %s: %s %s", client, action, name)
        on_action(
            AdminRecord(timestamp=round(time(), 4), action=action, backend=name, client=client)
        )

    def shown(name: str) -> Response:
        return json_response(status.backend(cluster.named(known(name))[0].name))

    async def drain_report(name: str, wait: float, until: str = "empty") -> Response:
        def is_over(report: dict[str, Any]) -> bool:
            # Between two turns it is empty, but a backend that keeps its sessions gets the next.
            keeps_sessions = not (report["draining"] or report["takes_new_sessions"])
            minds_sessions = keeps_sessions or until == "no_sessions"
            return bool(report["empty"]) and not (minds_sessions and report["sessions"])

        if status.has_company:
            await asyncio.sleep(_NEWS_TRAVELS)
        await asyncio.gather(*(server.read_load() for server in cluster.named(name)))
        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while not ((report := status.drain(name))["takes_new_sessions"] or is_over(report)):
                    await asyncio.sleep(_POLL)
        cluster.tidy()
        report = status.drain(name)
        return json_response(report, 200 if is_over(report) else 202)

    router = APIRouter(prefix="/admin", dependencies=[Depends(authorise)])

    @router.get("/status")
    async def show_status() -> Response:
        state = {"policy": services.settings.policy} | status.describe()
        return json_response(state | {"requests": status.snapshot().requests})

    @router.get("/slack")
    async def show_slack() -> Response:
        return json_response(await status.snapshots())

    @router.post("/backends")
    async def add(request: Request) -> Response:
        declared_size(request.headers, _BODY_BYTES)
        patience = services.settings.timeouts.request_body
        data = await read_upload(request.receive, request.scope[WIRE], _BODY_BYTES, patience)
        try:
            name = membership.add(msgspec.json.decode(data))
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise bad_request(f"The body cannot be read as JSON: {error}") from None
        record("add", name, request)
        if checks := [server.check() for server in cluster.named(name)]:
            await asyncio.wait(checks, timeout=services.settings.timeouts.probe)
        response = shown(name)
        response.status_code = 201
        return response

    @router.post("/backends/{name}/drain")
    async def drain(
        request: Request, name: str, wait: str = "0", until: str = "empty", only: str | None = None
    ) -> Response:
        seconds, until = _seconds(wait), _one_of("until", until, _ENDS)
        if only is not None:
            _one_of("only", only, ("new_sessions",))
        membership.drain(known(name), only_new_sessions=only is not None, wait=seconds)
        record("drain_new_sessions" if only else "drain", name, request)
        return await drain_report(name, seconds, until)

    @router.get("/backends/{name}/drain")
    async def show_drain(name: str, wait: str = "0", until: str = "empty") -> Response:
        return await drain_report(known(name), _seconds(wait), _one_of("until", until, _ENDS))

    @router.post("/backends/{name}/undrain")
    async def undrain(request: Request, name: str) -> Response:
        membership.undrain(known(name))
        record("undrain", name, request)
        return shown(name)

    @router.delete("/backends/{name}")
    async def remove(request: Request, name: str, wait: str = "0") -> Response:
        seconds = _seconds(wait)
        membership.remove(known(name), seconds)
        record("remove", name, request)
        return await drain_report(name, seconds)

    return router


def _is_whole(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 16


def _one_of(name: str, given: str, allowed: tuple[str, ...]) -> str:
    if given not in allowed:
        raise bad_request(f"{name} must be {' or '.join(allowed)}.", name)
    return given


def _seconds(wait: str) -> float:
    try:
        return min(float(wait) if _is_whole(wait) else parse_duration(wait), LONGEST_WAIT)
    except ValueError as error:
        raise bad_request(f"wait {error}.", "wait") from None
