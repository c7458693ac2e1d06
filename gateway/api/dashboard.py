"""The route under /admin that feeds the dashboard."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from gateway.api.replies import json_response
from gateway.api.shared import ApiState
from gateway.dashboard.drains import drains
from gateway.dashboard.entries import Result
from gateway.dashboard.gathering import Gathering
from gateway.dashboard.history import History
from gateway.dashboard.overview import overview
from gateway.dashboard.search import LONGEST_TEXT, Query
from gateway.dashboard.splits import shares
from gateway.errors import bad_request
from gateway.live.peers import Peers
from gateway.live.status import Status
from gateway.state.base import Store
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.spans import RequestTrace

_TIME = "must be a time after 1970, in seconds"
_WANTED = {
    "text": f"can have at most {LONGEST_TEXT} characters",
    "results": f"must be among {', '.join(Result)}",
    **dict.fromkeys(("since", "until", "before"), _TIME),
    "before_number": "must be the number of a row",
}


def dashboard_routes(
    api: ApiState, status: Status, history: History, peers: Peers, store: Store
) -> APIRouter:
    router, gathering = APIRouter(), Gathering(history, peers, store)

    @router.get("/dashboard")
    async def show_dashboard(request: Request) -> Response:
        query = _read_query(request)
        # It would be sent to the other replicas, through Redis.
        admin_key = request.headers.get("authorization", "").partition(" ")[2]
        words = re.split(r'[\s:"*]+', query.text)
        if any(
            text and (text == admin_key or api.keys.is_one(text)) for text in [query.text, *words]
        ):
            raise bad_request("That is an API key. Search for its name instead.", "text")
        parts, settings = await gathering.parts(query), api.services.settings
        splits = shares(settings.splits, api.services.cluster.catalog)
        state = overview({"policy": settings.policy, "splits": splits} | status.describe(), parts)
        replicas = {"answered": len(parts), "all": max(peers.count(), settings.workers, len(parts))}
        more = {"replicas": replicas, "samples": list(history.samples)}
        state["drains"] = drains(api.services.cluster, status)
        state["batches"] = api.batches and api.batches.describe()
        return json_response(state | more | {"trace_ui": settings.trace_ui})

    return router


def running_calls(api: ApiState) -> Iterator[tuple[RequestRecord, RequestTrace]]:
    for call in list(api.calls):
        if record := call.record_so_far():
            yield record, call.trace


def _read_query(request: Request) -> Query:
    given: dict[str, Any] = {name: text.strip() for name, text in request.query_params.items()}
    if "results" in given:
        given["results"] = given["results"].split(",")
    for name in given.keys() & _WANTED:
        try:
            msgspec.convert({name: given[name]}, Query, strict=False)
        except msgspec.ValidationError:
            raise bad_request(f"The search's {name} {_WANTED[name]}.", name) from None
    return msgspec.convert(given, Query, strict=False)
