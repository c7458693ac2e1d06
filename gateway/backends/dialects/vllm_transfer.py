"""Finds a vLLM server's connector, and the directions in which it is safe to use."""

import re
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit
from uuid import uuid4

import httpx

from gateway.backends.connectors.base import Connector
from gateway.backends.connectors.mooncake import BOOTSTRAP_PORT, Mooncake
from gateway.backends.connectors.nixl import Nixl, NixlPush, pushes
from gateway.backends.dialects.base import Facts
from gateway.backends.legs import Json
from gateway.backends.metrics_text import has_series
from gateway.http.client import get_json, http_client, is_unclear, json_of
from gateway.http.transport import Pool
from gateway.scheduling.types import Role

# Earlier versions answer an expired lease with wrong text, and can crash on a reused token.
OLDEST_SAFE_VERSION = (0, 35)
NO_CONNECTOR = "it has no NIXL or Mooncake connector (see --kv-transfer-config)"
REPLACED_BY_OFFLOAD = "--kv-offloading-size has switched off any NIXL or Mooncake connector"
IS_PRODUCER = "its kv_role is kv_producer, where a running step can overwrite KV that is loaded"
HIDES_ROLE = (
    "its Rust front end does not show its kv_role; "
    "if it runs NixlConnector as kv_consumer or kv_both, give it `transfer: both`"
)
_NOT_ANSWERED = "it has not yet answered the probe for a connector"
# vLLM has this metric exactly where it guards the blocks that it loads into.
_GUARDS_IMPORTS = "vllm:num_requests_kv_fetch_by_stage"
# A probe that generates a token waits behind whatever the backend is prefilling.
_GENERATE_TIMEOUT = 60.0
_PROBE_IDS = [11, 12, 13]


def find_connector(facts: Facts, metrics: str, shows_role: bool) -> None:
    """The Rust front end has the same metrics in any role, and names only a connector in use."""
    version = tuple(map(int, re.findall(r"\d+", facts.version or "")[:2]))
    is_producer = shows_role and not has_series(metrics, _GUARDS_IMPORTS)
    if version < OLDEST_SAFE_VERSION:
        facts.why_no_transfer = "it runs a vLLM older than 0.35, where a hand-off is not safe"
    elif facts.settings.transfer == "none":
        facts.why_no_transfer = "its transfer setting is none"
    elif not facts.has_metrics:
        # A probe could crash an engine whose connector only imports.
        facts.why_no_transfer = "its metrics, which name its connector, are off"
    elif facts.offloads:
        facts.why_no_transfer = REPLACED_BY_OFFLOAD
    elif has_series(metrics, "vllm:mooncake_xfer_"):
        _find_mooncake(facts, is_producer)
    elif not (shows_role or facts.settings.transfer):
        facts.why_no_transfer = HIDES_ROLE
    elif has_series(metrics, "vllm:nixl_") or (
        facts.settings.transfer == "import" and not shows_role
    ):
        _use(facts, Nixl(), facts.settings.transfer, is_producer)
    else:
        facts.why_no_transfer = _NOT_ANSWERED
        facts.questions.append(partial(_ask_for_an_export, is_producer))


async def generate(
    client: httpx.AsyncClient, facts: Facts, params: Json | None = None, leg_id: str = ""
) -> httpx.Response:
    """One token, from a prompt of three."""
    body = {"model": facts.base_model, "prompt": _PROBE_IDS, "max_tokens": 1}
    return await client.post(
        "/v1/completions",
        json=body | ({"kv_transfer_params": params} if params else {}),
        timeout=_GENERATE_TIMEOUT,
        headers={"x-request-id": leg_id} if leg_id else {},
    )


def _use(facts: Facts, connector: Connector, direction: str | None, is_producer: bool) -> None:
    facts.exports, facts.imports = direction != "import", direction != "export" and not is_producer
    facts.why_no_import = IS_PRODUCER if is_producer and direction != "export" else None
    if facts.exports or facts.imports:
        facts.connector, facts.why_no_transfer = connector, None
    else:
        facts.why_no_transfer = IS_PRODUCER


async def _ask_for_an_export(is_producer: bool, client: httpx.AsyncClient, facts: Facts) -> bool:
    leg_id = uuid4().hex
    response = await generate(client, facts, Nixl().export_params(leg_id), leg_id)
    if is_unclear(response.status_code):
        return False
    answered = json_of(response).get("kv_transfer_params")
    connector = NixlPush() if pushes(answered) else Nixl()
    facts.probe_lease = connector.lease(facts.settings.label, leg_id, answered, hit_limit=True)
    if facts.probe_lease:
        _use(facts, connector, facts.settings.transfer, is_producer)
    else:
        facts.why_no_transfer = NO_CONNECTOR
    return True


def _find_mooncake(facts: Facts, is_producer: bool) -> None:
    """Nothing shows whether it may export, and a leg in the wrong direction crashes the engine."""
    by_role = {Role.PREFILL: "export", Role.DECODE: "import", None: None}[facts.settings.role]
    direction = facts.settings.transfer or by_role
    if direction is None:
        facts.why_no_transfer = "Mooncake needs to be told its direction (see --prefill, --decode)"
    elif direction == "import":
        _use(facts, Mooncake(), direction, is_producer)
    else:
        host = urlsplit(facts.settings.url).hostname or ""
        host = f"[{host}]" if ":" in host else host
        bootstrap = facts.settings.bootstrap or f"http://{host}:{BOOTSTRAP_PORT}"
        facts.why_no_transfer = f"Mooncake's bootstrap server is not at {bootstrap}"
        facts.questions.append(partial(_ask_bootstrap, bootstrap, direction, is_producer))


async def _ask_bootstrap(
    bootstrap: str, direction: str, is_producer: bool, _: httpx.AsyncClient, facts: Facts
) -> bool:
    """The bootstrap server lists an engine for each data-parallel rank."""
    with closing(Pool(bootstrap)) as pool:
        by_rank = await get_json(http_client(pool, 3), "/query")
    match by_rank.get(facts.engine or next(iter(facts.engines), "0")):
        case {"engine_id": str(engine_id)} if engine_id:
            _use(facts, Mooncake(bootstrap, engine_id), direction, is_producer)
            return True
    return False
