"""What the scheduler is told of a backend's limits, adapters and ranks."""

import asyncio

import pytest

from gateway.backends.dialects.base import Facts
from gateway.backends.dialects.vllm import Vllm
from gateway.scheduling.types import Load
from tests.scheduling.fleet import Fleet
from tests.support.engines import start_engine
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.virtual_time


def metrics(running, *adapters):
    lines = [f'vllm:num_requests_running{{engine="0"}} {running}']
    lines.append('vllm:num_requests_waiting{engine="0"} 3.0')
    for most, names, when in adapters:
        labels = f'running_lora_adapters="{names}",waiting_lora_adapters="{names}"'
        lines.append(f'vllm:lora_requests_info{{max_lora="{most}",{labels}}} {when}')
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("running", "series", "adapters", "most"),
    [
        (2, [], "", None),
        (2, [(2, "a", 1.7e9), (2, "b,c", 1.9e9), (2, "", 1.8e9)], "bc", 2),
        (2, [(1, "a,b", 1.7e9)], "a", 1),
        (2, [(1, "", 1.7e9)], "", 1),
        (0, [(1, "a", 1.7e9)], "", 1),
        (2, [("many", "a", 1.7e9)], "", None),
    ],
)
def test_the_adapters_that_run_are_read_from_the_newest_series(running, series, adapters, most):
    load = Vllm().load(metrics(running, *series), Facts())
    assert load == Load(None, running, 3, frozenset(adapters), most)


def test_no_rank_is_given_the_adapters_of_all():
    assert Vllm().load(metrics(2, (1, "a", 1.7e9)), Facts(engine="0")) == Load(None, 2, 3)


@pytest.mark.parametrize(("for_capacity", "limit"), [(0, 256), (1, 8)])
def test_requests_that_wait_for_their_kv_do_not_show_a_limit_on_sequences(for_capacity, limit):
    fleet, text = Fleet(), metrics(8)
    for reason, waiting in ("capacity", for_capacity), ("deferred", 3 - for_capacity):
        text += f'\nvllm:num_requests_waiting_by_reason{{engine="0",reason="{reason}"}} {waiting}'
    for _ in range(8):
        fleet.stream(0)
    for _ in range(3):
        fleet.scheduler.load_reported("a", Vllm().load(text, Facts()))
    assert fleet.backends["a"].max_sequences == limit


def test_drafts_take_their_part_of_a_steps_budget():
    fleet, text = Fleet(), metrics(100)
    for name, value in ("drafts", 1000), ("draft_tokens", 3990):
        text += f'\nvllm:spec_decode_num_{name}_total{{engine="0"}} {value}'
    fleet.scheduler.load_reported("a", Vllm().load(text, Facts()))
    assert fleet.backends["a"].latency.steps(10 * (2048 - 500), decodes=100) == 10


async def test_a_running_adapter_is_seen(stack):
    (backend,) = await stack.fleet(1, options={"adapters": ("sql", "poet")})
    asking = asyncio.create_task(stack.post(streamed(chat(model="poet", ignore_eos=True))))
    server = stack.gateway.cluster.servers[backend.name]
    await eventually(lambda: (server.load.adapters, server.load.max_adapters) == ({"poet"}, 2))
    asking.cancel()


async def test_slots_are_known_only_if_configured_or_reported(stack):
    vllms = [await stack.backend(), await stack.backend()]
    others = [await start_engine(stack, name) for name in ("llama.cpp", "ollama")]
    listed = [vllms[0].url, {"url": vllms[1].url, "max_sequences": 256}, *(e.url for e in others)]
    await stack.start_gateway(listed)
    known = [stack.gateway.cluster.backend(b.name).spec.knows_max_sequences for b in vllms + others]
    assert known == [False, True, True, False]


async def test_sglang_decodes_in_a_prefill_only_with_mixed_chunks(stack):
    plain, mixed = [await start_engine(stack, "sglang") for _ in range(2)]
    mixed.routes = {"/server_info": plain.routes["/server_info"] | {"enable_mixed_chunk": True}}
    await stack.start_gateway([plain.url, mixed.url])
    specs = [stack.gateway.cluster.backend(engine.name).spec for engine in (plain, mixed)]
    assert [spec.decodes_in_prefill for spec in specs] == [False, True]


@pytest.mark.parametrize("experts", [True, False])
async def test_only_ranks_that_share_experts_step_together(stack, experts):
    servers = [await stack.backend(ranks=n, expert_parallel=experts) for n in (2, 2, 1)]
    await stack.start_gateway([server.url for server in servers])
    names = [server.name if experts else "" for server in servers[:2] for _ in range(2)] + [""]
    backends = stack.only_fleet.scheduler.ledger.backends
    await eventually(lambda: sorted(b.spec.steps_with for b in backends.values()) == sorted(names))


async def test_emulated_ranks_that_share_experts_take_their_steps_together(stack):
    backend = await stack.backend(ranks=2, expert_parallel=True)
    cores, asking = backend.emulator.cores, []
    # A long context makes each step of the second rank's slower.
    for rank, text in enumerate(("Hi", "word " * 8000)):
        body, headers = streamed(chat(text, ignore_eos=True)), {"x-data-parallel-rank": str(rank)}
        asking.append(asyncio.create_task(stack.post(body, backend.url, headers=headers)))
    await eventually(lambda: all(core.generated_tokens for core in cores))
    lead, begun = cores[0].generated_tokens - cores[1].generated_tokens, cores[1].generated_tokens
    await eventually(lambda: cores[1].generated_tokens > begun + 100)
    assert cores[0].generated_tokens - cores[1].generated_tokens == lead
    for each in asking:
        each.cancel()
