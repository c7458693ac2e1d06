"""vLLM, the one engine whose KV we can move."""

import re
from dataclasses import replace

import httpx

from gateway.backends.calling import call
from gateway.backends.continuation import Continuation, probe_continuation
from gateway.backends.dialects.base import Dialect, Facts, short_text
from gateway.backends.dialects.vllm_transfer import find_connector, generate
from gateway.backends.legs import Json, Leg, Purpose
from gateway.backends.metrics_text import count, has_series, largest, samples, share
from gateway.http.client import get_json, is_unclear, json_of
from gateway.scheduling.types import Load

RANK_HEADER = "x-data-parallel-rank"
MAX_RANKS = 256
HIDES_ENGINES = "its URL hides several engines"
_RUST_OWNER = "vllm-frontend-rs"
_UNSALTED = ("/v2/embed", "/cohere/", "/v1/audio/")
_TOKENIZE_TIMEOUT = 1.0
_COUNT = re.compile(rb'"count":\s*(\d{1,10})\b').search
# The end of a `system_fingerprint` that names ranks and no expert parallelism.
_INDEPENDENT_RANKS = re.compile(r"-dp\d+-\w+$")


class Vllm(Dialect):
    name = "vllm"
    owners = ("vllm", _RUST_OWNER)
    one_model = takes_stream_options = has_seams = True
    may_read_salt = False
    completion_limit = 16

    async def describe(self, client: httpx.AsyncClient, facts: Facts) -> None:
        facts.version = short_text((await get_json(client, "/version")).get("version"))
        first, text = (await client.get("/metrics")).text, (await client.get("/metrics")).text
        facts.has_metrics, facts.started = has_series(text, "vllm:"), start_time(text)
        facts.emulated = has_series(text, "emulator:")
        # A router passes on the model list, but has no version of vLLM's to give.
        if facts.version is None or start_time(first) != facts.started:
            facts.opaque, facts.why_no_transfer = True, HIDES_ENGINES
            return
        running = samples(text, "vllm:num_requests_running")
        engines = {labels.get("engine", "0") for labels, _ in running}
        facts.engines = sorted(engines, key=lambda label: (len(label), label))[:MAX_RANKS]
        if len(facts.engines) > 1:
            if facts.rank is None or facts.rank >= len(facts.engines):
                return  # Each rank will be described by itself.
            facts.engine, facts.steps_with_others = facts.engines[facts.rank], True
            facts.questions.append(_ask_about_ranks)
        _read_cache_config(facts, text)
        facts.offload_tokens = self.offload_tokens(text, facts)
        facts.asleep = self.is_asleep(text, facts)
        facts.speculative = has_series(text, "vllm:spec_decode_")
        facts.continuation = Continuation(settled=False)
        facts.questions.append(_ask_about_continuing)
        is_rust = facts.models[facts.base_model].get("owned_by") == _RUST_OWNER
        find_connector(facts, text, shows_role=not is_rust)

    def load(self, metrics: str, facts: Facts) -> Load:
        usage = share(metrics, "vllm:kv_cache_usage_perc", facts.engine)
        load = Load(
            share(metrics, "vllm:gpu_cache_usage_perc", facts.engine) if usage is None else usage,
            count(metrics, "vllm:num_requests_running", facts.engine),
            count(metrics, "vllm:num_requests_waiting", facts.engine) or 0,
            deferred=_deferred(metrics, facts.engine),
            draft_tokens=_draft_tokens(metrics, facts.engine),
        )
        # With several ranks, this one metric does not say whose adapters it names.
        return _with_adapters(load, metrics) if facts.engine is None else load

    def is_asleep(self, metrics: str, facts: Facts) -> bool:
        states = samples(metrics, "vllm:engine_sleep_state", facts.engine)
        awake = [value for labels, value in states if labels.get("sleep_state") == "awake"]
        return bool(awake) and not any(awake)

    def offload_tokens(self, metrics: str, facts: Facts) -> int | None:
        sizes = [
            _numbers(labels).get(label, 0) * unit
            for name, label, unit in (
                ("vllm:kv_offload_config_info", "cpu_kv_cache_size_tokens", 1),
                ("vllm:simple_kv_offload_info", "capacity_blocks", facts.block_size or 0),
            )
            for labels, _ in samples(metrics, name, facts.engine)
        ]
        return max(sizes, default=0) or None

    def own_cache(self, card: Json, route: str, salt: str) -> Json:
        return {} if route.startswith(_UNSALTED) else {"cache_salt": salt}

    async def count_tokens(self, client: httpx.AsyncClient, body: bytes) -> int | None:
        reply = await call(
            client, Leg(Purpose.QUESTION, "/tokenize", body, seconds=_TOKENIZE_TIMEOUT)
        )
        # Decoding the ids that come with it would hold up every stream.
        found = reply.status == 200 and _COUNT(reply.body)
        return int(found[1]) if found else None


def start_time(metrics: str) -> float | None:
    return largest(metrics, "process_start_time_seconds")


def _numbers(labels: dict[str, str]) -> dict[str, int]:
    return {key: int(v) for key, v in labels.items() if re.fullmatch(r"[0-9]{1,12}", v)}


def _read_cache_config(facts: Facts, text: str) -> None:
    found = samples(text, "vllm:cache_config_info")
    own = [labels for labels, _ in found if labels.get("engine") == facts.engine]
    labels = own[0] if own else found[0][0] if found else {}
    number = _numbers(labels)
    facts.block_size = number.get("block_size") or None
    facts.offloads = labels.get("kv_offloading_size", "None") != "None"
    by_blocks = number.get("block_size", 0) * number.get("num_gpu_blocks", 0)
    facts.kv_tokens = number.get("kv_cache_size_tokens") or by_blocks or None
    facts.caches_prefixes = labels.get("enable_prefix_caching") != "False"
    # NIXL refuses a peer that differs in any of these.
    root = facts.models[facts.base_model].get("root")
    facts.kv_format = f"vLLM {facts.version}, {root}, KV as {labels.get('cache_dtype', 'auto')}"


def _deferred(text: str, engine: str | None) -> int:
    found = samples(text, "vllm:num_requests_waiting_by_reason", engine)
    return int(max([0.0, *(n for labels, n in found if labels.get("reason") != "capacity")]))


def _draft_tokens(text: str, engine: str | None) -> int:
    drafts = count(text, "vllm:spec_decode_num_drafts_total", engine)
    tokens = count(text, "vllm:spec_decode_num_draft_tokens_total", engine)
    return round(tokens / drafts) if drafts and tokens else 0


def _with_adapters(load: Load, text: str) -> Load:
    """Each set of adapters that there has been keeps a series, whose value is when it last was."""
    found = samples(text, "vllm:lora_requests_info")
    labels = max(found, key=lambda sample: sample[1])[0] if found else {}
    if not re.fullmatch(r"[1-9][0-9]{0,5}", labels.get("max_lora", "")):
        return load
    most = int(labels["max_lora"])
    # The label also names those that only wait, after the older ones that run.
    names = labels.get("running_lora_adapters", "").split(",")[:most] if load.running else []
    return replace(load, adapters=frozenset(filter(None, names)), max_adapters=most)


async def _ask_about_continuing(client: httpx.AsyncClient, facts: Facts) -> bool:
    if not facts.continuation.settled:
        facts.continuation = await probe_continuation(client, facts.base_model)
    return facts.continuation.settled


async def _ask_about_ranks(client: httpx.AsyncClient, facts: Facts) -> bool:
    """Those of a mixture of experts step together. Only an answer's fingerprint hints at one."""
    response = await generate(client, facts)
    fingerprint = str(json_of(response).get("system_fingerprint"))[:200]
    facts.steps_with_others = not _INDEPENDENT_RANKS.search(fingerprint)
    return not is_unclear(response.status_code)
