"""The route under /admin that feeds the dashboard."""

from collections.abc import Iterator
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from gateway.api.calls import ApiState
from gateway.api.replies import json_response
from gateway.dashboard.entries import Entry, pack
from gateway.dashboard.gathering import Gathering
from gateway.dashboard.history import History
from gateway.dashboard.overview import overview
from gateway.dashboard.search import Query
from gateway.errors import bad_request
from gateway.live.peers import Peers
from gateway.live.status import Status
from gateway.state.base import Store


def dashboard_routes(
    api: ApiState, status: Status, history: History, peers: Peers, store: Store
) -> APIRouter:
    router, gathering = APIRouter(), Gathering(history, peers, store)

    @router.get("/dashboard")
    async def show_dashboard(request: Request) -> Response:
        query = _read_query(request)
        # It would be sent to the other replicas, through Redis.
        if api.keys.is_one(query.text):
            raise bad_request("That is an API key. Search for its name instead.", "text")
        parts, settings = await gathering.parts(query), api.services.settings
        state = overview({"policy": settings.policy} | status.describe(), parts)
        replicas = {"answered": len(parts), "all": max(peers.count(), settings.workers, len(parts))}
        more = {"replicas": replicas, "samples": list(history.samples)}
        return json_response(state | more | {"trace_ui": settings.trace_ui})

    return router


def running_calls(api: ApiState) -> Iterator[Entry]:
    for call in list(api.calls):
        if record := call.record_so_far():
            yield pack(id(call) % 2**53, record, call.trace.phases)


def _read_query(request: Request) -> Query:
    given: dict[str, Any] = {name: text.strip() for name, text in request.query_params.items()}
    if "results" in given:
        given["results"] = given["results"].split(",")
    try:
        return msgspec.convert(given, Query, strict=False)
    except msgspec.ValidationError as error:
        raise bad_request(f"The search cannot be read: {error!s:.200}") from None
