"""A real hand-off out of each backend that exports, and into each that imports."""

import asyncio
from time import monotonic
from uuid import uuid4

import httpx

from gateway.backends.client import WITH_HEADERS
from gateway.backends.dialects.vllm import NO_CONNECTOR
from gateway.backends.metrics_text import samples
from gateway.config import Settings
from gateway.doctor.findings import Finding
from gateway.doctor.patient import CallFailed, Patient

_NIXL = """--kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'"""
_FIXES = {
    NO_CONNECTOR: f"Start vLLM with {_NIXL}, and its own VLLM_NIXL_SIDE_CHANNEL_PORT.",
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
_PROMPT_TOKENS = 1024
# vLLM updates its metrics only when its engine next steps.
_METRICS_WITHIN = 5.0


async def check(settings: Settings, fleet: list[Patient]) -> list[Finding]:
    facts = fleet[0].server.facts
    if len(fleet) < 2 or not facts.dialect.has_seams:
        why = "one backend has nobody to hand off to" if len(fleet) < 2 else "it is not vLLM"
        return [Finding("skipped", "transfer", fleet[0].model, why)]
    findings = []
    for patient in fleet:
        why = patient.server.facts.why_no_transfer or ""
        if fix := next((fix for cause, fix in _FIXES.items() if cause in why), None):
            needed = settings.policy != "aggregated"
            findings.append(
                Finding("failed" if needed else "warning", "connector", patient.name, why, fix)
            )
    pairs = _pairs(fleet)
    if not pairs and not findings:
        kinds = "; ".join(sorted({patient.server.kv_group for patient in fleet}))
        fix = (
            "Give them one connector, version and --kv-cache-dtype, and check backends[].transfer."
        )
        findings.append(
            Finding("warning", "transfer", fleet[0].model, f"no two can exchange KV: {kinds}", fix)
        )
    return findings + [await _hand_off(*pair) for pair in pairs]


def _pairs(fleet: list[Patient]) -> list[tuple[Patient, Patient]]:
    def works(source: Patient, target: Patient) -> bool:
        one, other = source.server.spec, target.server.spec
        return (
            source is not target
            and one.exports
            and other.imports
            and one.kv_group == other.kv_group
        )

    pairs: list[tuple[Patient, Patient]] = []
    for index, patient in enumerate(fleet):
        pairs += [(patient, each) for each in fleet[index:] + fleet if works(patient, each)][:1]
    for patient in fleet:
        if not any(target is patient for _, target in pairs):
            pairs += [(each, patient) for each in fleet if works(each, patient)][:1]
    return pairs


async def _hand_off(source: Patient, target: Patient) -> Finding:
    subject, leg_id = f"{source.name} to {target.name}", uuid4().hex
    body = source.completion(min(_PROMPT_TOKENS, source.context // 2, target.context // 2), 1)
    connector, lease = source.server.facts.connector, None
    same_id = {"extensions": {WITH_HEADERS: {"x-request-id": leg_id}}}
    try:
        before = await _totals(source, target)
        params = connector.export_params(leg_id) if connector else {}
        answer = await source.post(
            "/v1/completions", body | {"kv_transfer_params": params}, **same_id
        )
        lease = source.server.lease(leg_id, answer.get("kv_transfer_params"), hit_limit=True)
        if lease is None:
            return Finding(
                "failed", "transfer", subject, "the export gave no lease", _FIXES[NO_CONNECTOR]
            )
        await target.post(
            "/v1/completions",
            body | {"kv_transfer_params": lease.params, "max_tokens": 2},
            **same_id,
        )
        deadline = monotonic() + _METRICS_WITHIN
        while True:
            after = await _totals(source, target)
            tokens, size, seconds = (b - a for a, b in zip(before, after, strict=True))
            if (tokens and size) or monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
    except (CallFailed, httpx.HTTPError) as error:
        return Finding("failed", "transfer", subject, f"the hand-off failed: {error}", _NO_PATH)
    if tokens < len(body["prompt"]) / 2:
        return Finding(
            "failed",
            "transfer",
            subject,
            "no KV moved: the decoder recomputed the prompt",
            _NO_PATH,
        )
    speed = f", {size / 1e6:.0f} MB at {size / seconds / 1e9:.3g} GB/s" if size and seconds else ""
    return Finding("ok", "transfer", subject, f"the KV of {tokens:.0f} tokens moved{speed}")


async def _totals(source: Patient, target: Patient) -> list[float]:
    """Tokens imported, bytes moved and seconds spent. The side that moves bytes counts them."""
    servers = {patient.server.label: patient.server for patient in (source, target)}
    texts = {label: (await server.client.get("/metrics")).text for label, server in servers.items()}
    by_source = samples(texts[target.server.label], "vllm:prompt_tokens_by_source_total")
    totals = [sum(n for labels, n in by_source if labels.get("source") == "external_kv_transfer")]
    for measure in ("bytes_transferred", "xfer_time_seconds"):
        names = [f"vllm:{connector}_{measure}_sum" for connector in ("nixl", "mooncake")]
        totals.append(
            sum(n for text in texts.values() for name in names for _, n in samples(text, name))
        )
    return totals
