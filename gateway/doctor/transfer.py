"""A real hand-off out of each backend that exports, and into each that imports."""

import asyncio
from time import monotonic
from typing import NamedTuple

import httpx

from gateway.apis import COMPLETIONS
from gateway.backends.dialects.vllm_transfer import (
    HIDES_ROLE,
    IS_PRODUCER,
    NO_CONNECTOR,
    REPLACED_BY_OFFLOAD,
)
from gateway.backends.legs import Purpose
from gateway.backends.metrics_text import samples
from gateway.config import Settings
from gateway.doctor.findings import Finding
from gateway.doctor.reached import CallFailed, Reached
from gateway.relay.hand_off import HandOff

_NIXL = """--kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'"""
_NIXL_AND_OFFLOAD = (
    '{"kv_connector":"MultiConnector","kv_role":"kv_both","kv_connector_extra_config":'
    '{"connectors":[{"kv_connector":"NixlConnector","kv_role":"kv_consumer"},'
    '{"kv_connector":"OffloadingConnector","kv_role":"kv_both",'
    '"kv_connector_extra_config":{"cpu_bytes_to_use":BYTES}}]}}'
)
_FIXES = {
    REPLACED_BY_OFFLOAD: f"For both, replace it with --kv-transfer-config '{_NIXL_AND_OFFLOAD}'.",
    NO_CONNECTOR: f"Start vLLM with {_NIXL}, and its own VLLM_NIXL_SIDE_CHANNEL_PORT.",
    IS_PRODUCER: "Start NIXL as a kv_consumer, which exports too; or set transfer: export.",
    HIDES_ROLE: "Set backends[].transfer: both, or export for a kv_producer.",
    "not yet answered": "It is busy or still warming up. Try again when it is idle.",
    "older than": "Upgrade vLLM to 0.35 or later.",
    "metrics": "Start vLLM without --disable-log-stats.",
    "direction": "List a kv_producer with --prefill and a kv_consumer with --decode.",
    "bootstrap": "Set backends[].bootstrap to its host and VLLM_MOONCAKE_BOOTSTRAP_PORT.",
}
_NO_PATH = (
    "Set VLLM_NIXL_SIDE_CHANNEL_HOST on each to an address that the others can reach, open "
    "VLLM_NIXL_SIDE_CHANNEL_PORT between them, and give all the same --dtype, --kv-cache-dtype "
    "and --kv-transfer-config. vLLM's log names the cause."
)
_PATHS_DIFFER = (
    "Their paths to the weights differ, and NIXL refuses such a peer whatever its kv_group. Use "
    'one path, or add "kv_connector_extra_config":{"enforce_handshake_compat":false} to each '
    "--kv-transfer-config, which turns off its other checks too."
)
_SLOW_LINK = (
    "KV is probably going over TCP; start vLLM with UCX_PROTO_INFO=y to see. On one host, let the "
    "containers share their PID and IPC namespaces and see each other's GPUs. Between hosts or "
    "pods, give each an RDMA device. Otherwise set backends[].transfer to none."
)
_PROMPT_TOKENS = 1024
# vLLM updates its metrics only when its engine next steps.
_METRICS_WITHIN = 5.0


class _Moved(NamedTuple):
    tokens: float
    size: float
    # With tensor parallelism each GPU makes a transfer, side by side, and their times are added.
    seconds: float
    transfers: float


class _NoLease(CallFailed):
    pass


async def check(settings: Settings, fleet: list[Reached]) -> list[Finding]:
    facts = fleet[0].server.facts
    if len(fleet) < 2 or not facts.dialect.has_seams:
        why = "one backend has nobody to hand off to" if len(fleet) < 2 else "it is not vLLM"
        return [Finding("skipped", "transfer", fleet[0].model, why)]
    findings = []
    for reached in fleet:
        why = reached.server.facts.why_no_transfer or ""
        if only_exports := not why and reached.server.facts.why_no_import:
            fix = _FIXES[IS_PRODUCER]
            findings.append(Finding("warning", "connector", reached.name, only_exports, fix))
        elif fix := next((fix for cause, fix in _FIXES.items() if cause in why), ""):
            needed = settings.policy != "aggregated"
            findings.append(
                Finding("failed" if needed else "warning", "connector", reached.name, why, fix)
            )
    pairs = _pairs(fleet)
    if not pairs and not findings:
        kinds = "; ".join(sorted({reached.server.kv_group for reached in fleet}))
        fix = (
            "Give them one connector, version and --kv-cache-dtype, give NIXL the kv_role "
            "kv_consumer, and check backends[].transfer."
        )
        findings.append(
            Finding("warning", "transfer", fleet[0].model, f"no two can exchange KV: {kinds}", fix)
        )
    return findings + [await _judge(*pair) for pair in pairs]


def _pairs(fleet: list[Reached]) -> list[tuple[Reached, Reached]]:
    def works(source: Reached, target: Reached) -> bool:
        return source.server.can_send_kv(target.server, source.model)

    pairs: list[tuple[Reached, Reached]] = []
    for index, reached in enumerate(fleet):
        pairs += [(reached, each) for each in fleet[index:] + fleet if works(reached, each)][:1]
    for reached in fleet:
        if not any(target is reached for _, target in pairs):
            pairs += [(each, reached) for each in fleet if works(each, reached)][:1]
    return pairs


async def _judge(source: Reached, target: Reached) -> Finding:
    subject = f"{source.name} to {target.name}"
    try:
        # The first hand-off pays for connecting and compiling.
        await _hand_off(source, target)
        moved, prefill = await _hand_off(source, target)
    except _NoLease as error:
        return Finding("failed", "transfer", subject, str(error), _FIXES[NO_CONNECTOR])
    except (CallFailed, httpx.HTTPError) as error:
        fix = f"{_PATHS_DIFFER} Otherwise: {_NO_PATH}" if source.root != target.root else _NO_PATH
        return Finding("failed", "transfer", subject, f"the hand-off failed: {error}", fix)
    detail = f"the KV of {moved.tokens:.0f} tokens moved"
    if moved.size and moved.seconds:
        seconds = moved.seconds / max(moved.transfers, 1)
        detail += f", {moved.size / 1e6:.0f} MB at {moved.size / moved.seconds / 1e9:.3g} GB/s"
        if seconds > prefill:
            times = f"{seconds * 1e3:.0f} ms, and computing it took {prefill * 1e3:.0f} ms"
            detail += f"; the link is too slow to pay, since that took {times}"
            return Finding("warning", "transfer", subject, detail, _SLOW_LINK)
    return Finding("ok", "transfer", subject, detail)


async def _hand_off(source: Reached, target: Reached) -> tuple[_Moved, float]:
    """Also gives the seconds that the prefill took."""
    body = source.completion(min(_PROMPT_TOKENS, source.context // 2, target.context // 2), 1)
    hand_off, connector = HandOff(lambda _: None), source.server.facts.connector
    export = hand_off.leg(Purpose.EXPORT, source.name, COMPLETIONS, dict(body), connector)
    before, began = await _totals(source, target), monotonic()
    hand_off.export_ended(await source.send(export), hit_limit=True)
    prefill = monotonic() - began
    if hand_off.lease is None:
        raise _NoLease("the export gave no lease")
    landing = body | {"max_tokens": 2}
    await target.send(hand_off.leg(Purpose.ANSWER, target.name, COMPLETIONS, landing, None))
    deadline = monotonic() + _METRICS_WITHIN
    while True:
        after = await _totals(source, target)
        moved = _Moved(*(b - a for a, b in zip(before, after, strict=True)))
        if (moved.tokens and moved.size) or monotonic() > deadline:
            break
        await asyncio.sleep(0.2)
    if moved.tokens < len(body["prompt"]) / 2:
        raise CallFailed("no KV moved, and the decoder recomputed the prompt")
    return moved, prefill


async def _totals(source: Reached, target: Reached) -> _Moved:
    """The side that moves bytes counts them."""
    servers = {reached.server.label: reached.server for reached in (source, target)}
    texts = {label: (await server.client.get("/metrics")).text for label, server in servers.items()}
    by_source = samples(texts[target.server.label], "vllm:prompt_tokens_by_source_total")
    totals = [sum(n for labels, n in by_source if labels.get("source") == "external_kv_transfer")]
    for measure in ("bytes_transferred_sum", "xfer_time_seconds_sum", "bytes_transferred_count"):
        names = [f"vllm:{connector}_{measure}" for connector in ("nixl", "mooncake")]
        totals.append(
            sum(n for text in texts.values() for name in names for _, n in samples(text, name))
        )
    return _Moved(*totals)
