"""The emulator's /metrics, under vLLM's names."""

import json
from time import time

from gateway.lab.emulator import connectors
from gateway.lab.emulator.core import Core


def render(cores: list[Core], started: float) -> str:
    lines = [line for rank, core in enumerate(cores) for line in _series(core, rank)]
    process = [] if cores[0].options.rust else [f"process_start_time_seconds {started}"]
    return "\n".join([*process, *lines, *_adapters(cores), ""])


def _adapters(cores: list[Core]) -> list[str]:
    """All of its adapters can run at once."""
    adapters = cores[0].options.adapters
    asked = {call.response.params.model for core in cores for call in core.calls}
    names = json.dumps(",".join(name for name in adapters if name in asked))
    labels = (
        f'max_lora="{len(adapters)}",running_lora_adapters={names},waiting_lora_adapters={names}'
    )
    return [f"vllm:lora_requests_info{{{labels}}} {time()}"] if adapters else []


def _series(core: Core, rank: int) -> list[str]:
    engine, options = core.engine, core.options
    lines: list[str] = []

    def add(name: str, value: float, **labels: object) -> None:
        labels |= {"engine": rank, "model_name": options.model}
        listed = ",".join(f"{key}={json.dumps(str(v))}" for key, v in sorted(labels.items()))
        lines.append(f"{name}{{{listed}}} {float(value)}")

    add("vllm:num_requests_running", len(engine.decoding) + len(engine.prefilling))
    add("vllm:num_requests_waiting", len(engine.waiting) + len(engine.importing))
    add("vllm:num_requests_waiting_by_reason", len(engine.waiting), reason="capacity")
    add("vllm:num_requests_waiting_by_reason", len(engine.importing), reason="deferred")
    if options.rust or (options.connector and not connectors.is_producer(options.connector)):
        add("vllm:num_requests_kv_fetch_by_stage", len(engine.importing), stage="in_progress")
    add("vllm:engine_sleep_state", not core.asleep, sleep_state="awake")
    add("vllm:engine_sleep_state", core.asleep, sleep_state="weights_offloaded")
    add("vllm:kv_cache_usage_perc", engine.cache.used / engine.cache.capacity)
    add("vllm:num_preemptions_total", engine.preemptions)
    add("vllm:generation_tokens_total", core.generated_tokens)
    add("vllm:prefix_cache_queries_total", core.prompt_tokens.total())
    add("vllm:prefix_cache_hits_total", core.prompt_tokens["local_cache_hit"])
    for source in ("local_compute", "local_cache_hit", "external_kv_transfer"):
        add("vllm:prompt_tokens_by_source_total", core.prompt_tokens[source], source=source)
    gibibytes = engine.tier and engine.tier.capacity * options.profile.kv_bytes_per_token / 2**30
    add(
        "vllm:cache_config_info",
        1,
        block_size=engine.cache.block_size,
        num_gpu_blocks=engine.cache.capacity // engine.cache.block_size,
        kv_cache_size_tokens=engine.cache.capacity,
        enable_prefix_caching=True,
        kv_offloading_size=None if options.connector else gibibytes,
    )
    if engine.tier:
        add("vllm:prompt_tokens_cached_by_source_total", core.offload_hits, source="host")
        if core.generated_tokens:
            add("vllm:kv_offload_config_info", 1, cpu_kv_cache_size_tokens=engine.tier.capacity)
    if options.profile.draft_tokens:
        add("vllm:spec_decode_num_drafts_total", core.generated_tokens)
        drafted = core.generated_tokens * options.profile.draft_tokens
        add("vllm:spec_decode_num_draft_tokens_total", drafted)
    # The Rust front end has no series of a connector's until it has been used.
    connector = "" if options.rust and not core.transfers else options.connector or ""
    if connector.startswith("mooncake"):
        add("vllm:mooncake_xfer_time_seconds_count", core.transfers)
        add("vllm:mooncake_bytes_transferred_sum", core.transferred_bytes)
    elif connector:
        add("vllm:nixl_xfer_time_seconds_sum", core.transfer_seconds)
        add("vllm:nixl_bytes_transferred_count", core.transfers)
        add("vllm:nixl_bytes_transferred_sum", core.transferred_bytes)
        add("vllm:nixl_num_failed_transfers_total", core.failed_transfers)
        add("vllm:nixl_num_kv_expired_reqs_total", core.leases.expired)
    add("emulator:leases", len(core.leases))
    add("emulator:violations_total", core.violations.total())
    return lines
