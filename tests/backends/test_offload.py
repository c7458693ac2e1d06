"""A backend's offload tier is found, in its metrics or in the config, and doctor tells of it."""

from dataclasses import replace

import pytest

from gateway.backends.dialects.base import Facts
from gateway.backends.dialects.vllm import Vllm
from gateway.config import Settings, validate
from gateway.doctor import offload, reach, transfer
from gateway.lab.kv_cache import Offload
from tests.support.stack import QUICK, chat, eventually

SMALL = replace(QUICK, kv_tokens=1024)
TIER = Offload(8192)
# As vLLM 0.35 names them.
METRICS = """
vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="5000",cpu_num_chunks="9",engine="0"} 1.0
vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="None",cpu_num_chunks="9",engine="1"} 1.0
vllm:simple_kv_offload_info{backend="cpu",capacity_blocks="100",engine="2"} 1.0
"""


@pytest.mark.parametrize(("engine", "tokens"), [("0", 5000), ("1", None), ("2", 3200), ("3", None)])
def test_each_rank_has_its_own_size(engine, tokens):
    assert Vllm().offload_tokens(METRICS, Facts(engine=engine, block_size=32)) == tokens


@pytest.mark.virtual_time
async def test_the_scheduler_is_told_the_tier_and_the_block_size(stack):
    told, silent, plain = [await stack.backend(offload=each) for each in (TIER, None, None)]
    await stack.start_gateway([told.url, {"url": silent.url, "offload_tokens": 500}, plain.url])

    def specs():
        return [stack.gateway.cluster.backend(each.name).spec for each in (told, silent, plain)]

    await eventually(lambda: [spec.offload_tokens for spec in specs()] == [8192, 500, None])
    assert all(spec.block_size == 16 and spec.imports for spec in specs())


@pytest.mark.virtual_time
async def test_the_emulator_loads_what_its_kv_cache_has_dropped(stack):
    backend = await stack.backend(profile=SMALL, offload=TIER)
    bodies = [chat(f"{number} " + "the slow river " * 200, max_tokens=4) for number in range(3)]
    first, *_ = [await stack.ask(body, backend.url) for body in bodies]
    assert not backend.core.offload_hits
    assert await stack.ask(bodies[0], backend.url) == first
    assert backend.core.offload_hits > 500


@pytest.mark.virtual_time
async def test_doctor_finds_it_and_says_what_has_switched_nixl_off(stack):
    setups = [(TIER, "nixl"), (TIER, None), (Offload(512), "nixl"), (None, "nixl")]
    backends = [await stack.backend(profile=SMALL, offload=o, connector=c) for o, c in setups]
    settings = validate(Settings, {"backends": [b.url for b in backends], "tokenizer": "none"})
    _, found = await reach.check(settings)
    for each in found:
        stack.callback(each.server.close)
    findings = [await offload.check(each) for each in found]
    assert [[f.status for f in each] for each in findings] == [["ok"], ["ok"], ["warning"], []]
    assert "8,192 tokens" in findings[0][0].detail
    (failed,) = [f for f in await transfer.check(settings, found) if f.status == "failed"]
    assert failed.subject == backends[1].name and "--kv-offloading-size" in failed.detail
    assert "MultiConnector" in failed.fix
