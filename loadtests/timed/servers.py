"""Starts one timed vLLM server, on loopback and with its telemetry off."""

import json
import os
import time
from pathlib import Path

import httpx

from gateway.errors import UsageError
from gateway.lab.processes import free_port
from loadtests.rig import PLAIN_HTTP
from loadtests.timed.install import ROOT
from loadtests.timed.model import NAME

_LOCAL = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(Path(__file__).with_name("site"))]),
    # The install compiles nothing, so the first start has to.
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLM_NO_USAGE_STATS": "1",
    # For /reset_prefix_cache.
    "VLLM_SERVER_DEV_MODE": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
_TIER = {"spec_name": "TimedTier", "spec_module_path": "loadtests.timed.plugin.offload"}
# vLLM pads each block of the tier to a page.
_PAGE = 4096


def start_server(rig, vllm, model, settings, flags, rust):
    """Returns its URL at once. Its output goes to `vllm.log` in its folder."""
    port, profile = free_port(), settings.profile
    command = [vllm, "serve", model, "--served-model-name", NAME]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--max-num-seqs", str(profile.max_sequences), "--enforce-eager"]
    command += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    if profile.draft_tokens:
        drafts = {"method": "ngram_gpu", "num_speculative_tokens": profile.draft_tokens}
        command += ["--speculative-config", json.dumps(drafts)]
    # A server that is started again must not find the socket or the store of its last life.
    script = 'rm -f "$0/link" "$0/store"; exec "$@" >>"$0/vllm.log" 2>&1'
    own = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())} | settings.environment()
    own |= {"VLLM_USE_RUST_FRONTEND": "1"} if rust else {}
    return rig.start_other(
        ["sh", "-c", script, settings.folder, *command, *flags], port, _LOCAL | own
    )


def empty(urls, within=60):
    """Empties their prefix caches, which vLLM does only once no request or lease holds a block."""
    deadline = time.monotonic() + within
    for url in urls:
        while not httpx.post(f"{url}/reset_prefix_cache", **PLAIN_HTTP).json()["success"]:
            if time.monotonic() > deadline:
                raise UsageError(f"{url} is not idle, {within} s after the last run")
            time.sleep(0.5)


def connector_flags(nixl, offload_blocks):
    tier = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    tier["kv_connector_extra_config"] = _TIER | {"cpu_bytes_to_use": offload_blocks * _PAGE}
    used = [_NIXL] * nixl + [tier] * bool(offload_blocks)
    if len(used) > 1:
        both = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": used}}
        used = [_NIXL | both]
    return ["--kv-transfer-config", json.dumps(used[0])] if used else []
