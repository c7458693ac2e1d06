"""How to start a planned fleet: vLLM's flags and the gateway's config."""

import json
from math import ceil, inf
from typing import Any

import yaml

from gateway.lab.hardware.profile import Profile
from gateway.lab.planning.demand import Demand
from gateway.lab.simulation.deployments import Deployment
from gateway.scheduling.types import Slo

_FIRST_PORT, _MOST_LISTED = 8001, 4096


def vllm_flags(demand: Demand, deployment: Deployment) -> list[str]:
    profile = demand.profile
    flags = ["--max-num-batched-tokens", str(deployment.chunk_size)]
    flags += ["--max-num-seqs", str(_sequences(deployment, profile))]
    flags += ["--enable-prompt-tokens-details", *profile.vllm_flags]
    flags += ["--tensor-parallel-size", str(profile.gpus)] * (profile.gpus > 1)
    tier_bytes = demand.offload.tokens * profile.kv_bytes_per_token if demand.offload else 0
    if deployment.connector:
        return [*flags, "--kv-transfer-config", _connector(tier_bytes)]
    return flags + ["--kv-offloading-size", str(ceil(tier_bytes / 2**30))] * bool(tier_bytes)


def _connector(tier_bytes: int) -> str:
    """`--kv-offloading-size` would replace NIXL, so a tier beside it needs MultiConnector."""

    def connector(name: str, **extra: Any) -> dict[str, Any]:
        return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}

    config: dict[str, Any] = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    if tier_bytes:
        tier = connector("OffloadingConnector", cpu_bytes_to_use=tier_bytes)
        config = connector("MultiConnector", connectors=[config, tier])
    return json.dumps(config, separators=(",", ":"))


def _sequences(deployment: Deployment, profile: Profile) -> int:
    """vLLM refuses to start with more sequences than tokens in a step."""
    return min(profile.max_sequences, deployment.chunk_size)


def gateway_config(demand: Demand, deployment: Deployment, backends: int) -> str:
    slos = {request.slo.name: request.slo for request in demand.sample}
    if len(slos) == 1:
        slos = {"chat": next(iter(slos.values()))}  # The default class: no header is needed.
    limits = {
        "chunk_size": deployment.chunk_size,
        "max_sequences": _sequences(deployment, demand.profile),
    }
    if demand.offload:
        limits["offload_tokens"] = demand.offload.tokens
    ports = range(_FIRST_PORT, _FIRST_PORT + min(backends, _MOST_LISTED))
    config = {
        "version": 1,
        "classes": {name: _class(slo) for name, slo in slos.items()},
        "backends": [{"url": f"http://127.0.0.1:{port}", **limits} for port in ports],
    }
    return yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120)


def _class(slo: Slo) -> dict[str, str]:
    def duration(seconds: float) -> str:
        return "off" if seconds == inf else f"{seconds * 1000:.3f}".rstrip("0").rstrip(".") + "ms"

    times = {"ttft": slo.ttft, "tpot": slo.tpot, "ttft_per_1k": slo.ttft_per_1k}
    return {name: duration(seconds) for name, seconds in times.items() if seconds}
