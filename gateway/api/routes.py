"""The whole HTTP surface. A path that is not listed here never reaches a backend."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.admin import admin_routes
from gateway.api.completions import Completions
from gateway.api.headers import require_key
from gateway.api.replies import json_response, refusal_response
from gateway.config import Settings
from gateway.errors import Refusal, no_backend
from gateway.live.fleet import Fleet
from gateway.live.status import Status
from gateway.prompts.body import Route
from gateway.state.base import SlackStore
from gateway.telemetry.metrics import Metrics

_ADMIN_BODY_BYTES = 64 * 1024


def build_api(
    settings: Settings,
    completions: Completions,
    fleet: Fleet,
    status: Status,
    store: SlackStore,
    metrics: Metrics,
) -> ASGIApp:
    api = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        max_body_size=_ADMIN_BODY_BYTES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.include_router(admin_routes(settings, fleet, status, store))

    @api.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        return refusal_response(refusal)

    @api.exception_handler(HTTPException)
    async def not_routed(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return refusal_response(Refusal(error.status_code, message, "bad_route"))

    @api.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "alive"})

    @api.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        if not (completions.accepting and fleet.ready):
            raise no_backend()
        return json_response({"status": "ready"})

    @api.get("/metrics")
    async def show_metrics() -> Response:
        status.set_gauges(metrics)
        metrics.state_degraded.set(store.degraded)
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @api.get("/v1/models")
    async def models(request: Request) -> Response:
        require_key(request.headers, settings.api_keys)
        if not fleet.models:
            raise no_backend()
        return json_response({"object": "list", "data": [m.card for m in fleet.models.values()]})

    @api.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        require_key(request.headers, settings.api_keys)
        return json_response(fleet.model(name).card)

    scheduled = {route.value: route for route in Route}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # A base URL with a trailing slash gives "/v1//models".
        scope["path"] = path = scope["path"].replace("//", "/").rstrip("/")
        route = scheduled.get(path)
        if route is None:
            await api(scope, receive, send)
        elif scope["method"] == "POST":
            await completions.serve(route, scope, receive, send)
        else:
            refusal = Refusal(405, f"{path} takes POST.", "bad_route")
            await refusal_response(refusal)(scope, receive, send)

    return app
