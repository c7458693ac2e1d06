"""The whole HTTP surface. A path that is not listed here never reaches a backend."""

import asyncio
import re
from collections.abc import Awaitable
from time import monotonic
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api import passthrough
from gateway.api.admission import Admission
from gateway.api.batch_routes import batch_routes
from gateway.api.calls import Call
from gateway.api.replies import json_response, refusal_response
from gateway.api.shared import ApiState
from gateway.apis import SCHEDULED
from gateway.dashboard.routes import page_routes
from gateway.errors import Refusal, no_backend, our_failure, shutting_down
from gateway.http.server import DECLINED_UPGRADE
from gateway.http.sink import SocketSink
from gateway.http.uploads import declared_size, read_upload
from gateway.http.wire import WIRE
from gateway.live.gauges import note_own_load, read_gauges
from gateway.live.membership import Membership
from gateway.live.status import Status

_METHODS = {
    **dict.fromkeys((*SCHEDULED, *passthrough.POSTED), "POST"),
    **dict.fromkeys(passthrough.ABOUT_THE_SERVER, "GET"),
}
_PATH_AS_GIVEN = "taichi.path"
_STORED = re.compile(r"/v1/responses/\w[\w-]{0,199}(/cancel|/input_items)?", re.ASCII)
_STORED_ROUTE = "/v1/responses/{id}"
_STORED_METHODS = {None: ("GET", "DELETE"), "/cancel": ("POST",), "/input_items": ("GET",)}
_SHOWN_TO_PAGES = [
    *("x-request-id", "request-id", "server-timing", "retry-after", "metadata"),
    *(
        f"x-ratelimit-{a}-{b}"
        for a in ("limit", "remaining", "reset")
        for b in ("requests", "tokens")
    ),
]


class Routes:
    """Those that reach a backend are plain ASGI, since FastAPI would cost more than the relay."""

    def __init__(
        self,
        api: ApiState,
        admission: Admission,
        status: Status,
        membership: Membership,
        admin: APIRouter,
    ) -> None:
        self._api, self._admission = api, admission
        self._others = _other_routes(api, status, membership)
        self._others.include_router(admin)
        self._others.include_router(batch_routes(api))
        self._others.include_router(page_routes())
        self._for_pages: ASGIApp | None = None

    def allow_origins(self, origins: list[str]) -> None:
        cors = CORSMiddleware(
            self._route, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=_SHOWN_TO_PAGES
        )
        self._for_pages = cors if origins else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[WIRE].flow.patience = self._api.services.settings.timeouts.slow_reader
        # A base URL with a trailing slash gives "/v1//models".
        scope[_PATH_AS_GIVEN] = given = scope["path"]
        scope["path"] = path = given.replace("//", "/").rstrip("/")
        if self._for_pages and not path.startswith("/admin"):
            return await self._for_pages(scope, receive, send)
        await self._route(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        if wanted := _METHODS.get(path):
            if method != wanted:
                return await refusal_response(_not_taken(scope, wanted), path)(scope, receive, send)
            await self._submit(path, scope, receive, send)
        elif (stored := _STORED.fullmatch(path)) and method in _STORED_METHODS[stored[1]]:
            query = quote(scope["query_string"], safe="=&%[]")
            target = method, f"{path}?{query}" if query else path
            await self._submit(_STORED_ROUTE, scope, receive, send, target)
        else:
            try:
                await self._others(scope, receive, send)
            except asyncio.CancelledError:
                if scope[WIRE].has_answered:
                    raise
                await refusal_response(shutting_down())(scope, receive, send)

    def _submit(
        self,
        route: str,
        scope: Scope,
        receive: Receive,
        send: Send,
        target: tuple[str, str] | None = None,
    ) -> Awaitable[None]:
        def upload(call: Call) -> Awaitable[bytes]:
            # Only what has come is held against others, since a size costs nothing to declare.
            if declared := declared_size(headers, limits.body_bytes):
                self._api.waiting.require_room(call.held, declared, limits.queue_bytes)
            seconds = settings.timeouts.request_body
            return read_upload(receive, scope[WIRE], limits.body_bytes, seconds, call.hold)

        limits = (settings := self._api.services.settings).limits
        headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        sink = SocketSink(scope[WIRE], send, limits.reader_buffer_bytes)
        return self._admission.submit(route, upload, sink, headers, target=target)


def _not_taken(scope: Scope, method: str) -> Refusal:
    path, offer = scope["path"], dict(scope["headers"]).get(DECLINED_UPGRADE, b"")
    # Codex tries a WebSocket first, and only this status makes it go on to HTTP at once.
    if b"websocket" in offer.lower():
        message, headers = f"{path} takes {method}, not a WebSocket.", {"upgrade": "HTTP/1.1"}
        return Refusal(426, message, "bad_route", headers=headers)
    return Refusal(405, f"{path} takes {method}.", "bad_route", headers={"allow": method})


def _listed_as(given: str, names: list[str]) -> str:
    """A model is often named by its folder, and clients and proxies tidy such a path."""

    def tidied(name: str) -> list[str]:
        return [part for part in name.split("/") if part not in ("", ".", "..")]

    alike = [name for name in names if tidied(name) == tidied(given)]
    return alike[0] if len(alike) == 1 else given


def _other_routes(api: ApiState, status: Status, membership: Membership) -> FastAPI:
    cluster = api.services.cluster
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    @app.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        return refusal_response(api.outages.with_wait(refusal, "", monotonic()))

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        return refusal_response(our_failure())

    @app.exception_handler(HTTPException)
    async def not_routed(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        refusal = Refusal(error.status_code, message, "bad_route")
        refusal.headers.update(error.headers or {})
        return refusal_response(refusal, request.scope["path"])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "alive"})

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        api.require_open()
        if not (cluster.ready and membership.has_read_edits):
            raise no_backend()
        return json_response({"status": "ready"})

    @app.get("/metrics")
    async def show_metrics(request: Request) -> Response:
        note_own_load(status, api.metrics)
        readings = [*read_gauges(status), *(api.batches.readings() if api.batches else ())]
        text = api.metrics.render(readings, api.keys.may_see_names(request.headers))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    card = cluster.catalog.card

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        tenant = api.keys.find(request.headers).tenant
        await cluster.catalog.refresh()
        names = api.model_names(tenant)
        if not cluster.catalog.by_name:
            raise no_backend()
        implied = {
            n for m, *_ in cluster.catalog.by_name.values() for n in m.dialect.other_names(m.name)
        }
        return json_response(
            {"object": "list", "data": [card(n) for n in names if n not in implied]}
        )

    @app.get("/v1/models/{name:path}")
    async def model(request: Request) -> Response:
        tenant = api.keys.find(request.headers).tenant
        given = request.scope[_PATH_AS_GIVEN].partition("/models/")[2]
        name = _listed_as(given, api.model_names(tenant))
        name = await cluster.catalog.by_pattern(name) or name
        await cluster.catalog.look_for(name)
        names = api.model_names(tenant)
        found = cluster.catalog.find(name, names)
        return json_response(card(name if name in names else found.name))

    return app
