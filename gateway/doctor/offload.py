"""Finds each backend's offload tier, where contexts that leave its KV cache are still kept."""

import httpx

from gateway.doctor.findings import Finding
from gateway.doctor.reached import Reached

_SET_IT = "Set backends[].offload_tokens to the tokens that its tier holds."


async def check(reached: Reached) -> list[Finding]:
    """vLLM tells a tier's size only once it has run a step, so this follows a check that does."""
    facts, given = reached.server.facts, reached.server.settings.offload_tokens
    try:
        metrics = (await reached.server.client.get("/metrics")).text if facts.has_metrics else ""
    except httpx.HTTPError:
        metrics = ""
    told = facts.dialect.offload_tokens(metrics, facts)
    if not (tokens := told or given):
        detail = "it offloads KV, but does not say how much, so its tier is not counted on"
        return [Finding("warning", "offload", reached.name, detail, _SET_IT)] * facts.offloads
    detail = f"its tier holds {tokens:,} tokens" + ("" if told else ", by the config")
    if told and given and not 0.9 < given / told < 1.1:
        fix = "Leave backends[].offload_tokens out. What the backend says is used."
        detail += f", but the config says {given:,}"
        return [Finding("warning", "offload", reached.name, detail, fix)]
    if facts.kv_tokens and tokens <= facts.kv_tokens:
        fix = "Make it larger than the KV cache: it holds a copy of what is there."
        detail += f", no more than its KV cache's {facts.kv_tokens:,}"
        return [Finding("warning", "offload", reached.name, detail, fix)]
    return [Finding("ok", "offload", reached.name, detail)]
