import asyncio
import time

import pytest

from gateway.lab.bench.fitting import fit_profile, profile_from_times
from gateway.lab.bench.load import Sender
from gateway.lab.bench.runs import Bench
from gateway.lab.bench.target import Calling, Target
from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import summarise
from gateway.lab.progress import ProgressLine
from gateway.lab.traffic import OpenLoop, Script
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Drawn, Request
from tests.support.engines import start_engine

LOOSE = synthetic.slo("loose", 60, 60_000)
SHORT = Drawn("short", lambda random: Request(300, 4, slo=LOOSE))


async def run(backend, workload=SHORT, count=6, rate=200, **options):
    bench = Bench(OpenLoop(workload, count), rate, **options)
    await bench.run([backend.url], ProgressLine())
    return bench.results[0]


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("warm", [True, False])
async def test_lengths_are_exact_and_the_cache_is_as_asked(stack, chat, warm):
    backend = await stack.backend()
    target = Target(backend.url, Calling(chat=chat))
    await target.prepare()
    load = Sender(target, Script(SHORT.sample(200, 6, 0)))
    if warm:
        await load.warm_cache()
    backend.core.prompt_tokens.clear()
    await load.run()
    target.pool.close()
    assert backend.core.prompt_tokens.total() == 6 * 300
    assert backend.core.prompt_tokens["local_cache_hit"] == 6 * 288 * warm


async def test_a_conversation_reuses_its_prefix(stack):
    backend = await stack.backend()
    target = Target(backend.url, Calling())
    await target.prepare()
    first = Request(900, 50, segments=((1, 800), (2, 100)), answer_segment=3)
    second = Request(
        1050, 2, 0.01, 0, segments=(*first.segments, (3, 50), (4, 100)), answer_segment=5
    )
    await Sender(target, Script([first, second])).run()
    target.pool.close()
    assert backend.core.prompt_tokens["local_cache_hit"] >= 896


async def test_it_is_open_loop_and_failures_are_misses(stack):
    backend = await stack.backend()
    target = Target(backend.url, Calling())
    await target.prepare()
    ends = [b'data: {"error": "x"}\n\ndata: [DONE]\n\n', b"data: [DONE]\n\n", b"data: {\n\n"]
    all_came = asyncio.Barrier(len(ends))

    async def script(body, reply):
        await all_came.wait()
        await reply.token("a")
        await reply.write(ends.pop(), last=True)

    backend.script, load = script, Sender(target, Script(SHORT.sample(200, 3, 0)))
    await load.run()
    target.pool.close()
    assert summarise(load.outcomes)["errors"] == {"error_event": 1, "cut_short": 1, "bad_data": 1}
    assert summarise(load.outcomes)["attainment"] == 0


async def test_it_warns_when_it_is_itself_late(stack):
    backend = await stack.backend()
    target = Target(backend.url, Calling())
    await target.prepare()
    load = Sender(target, Script([Request(30, 1), Request(30, 1, at=0.05)]))
    asyncio.get_running_loop().call_later(0.01, time.sleep, 0.3)
    await load.run()
    target.pool.close()
    assert "bottleneck" in load.report()["warnings"][0]


@pytest.mark.virtual_time
async def test_a_sweep_closes_in_on_the_rate_that_the_server_stops_taking(stack, monkeypatch):
    backend, rates = await stack.backend(profile=A100.slowed(0.001)), [0]
    sample = SHORT.sample
    monkeypatch.setattr(
        SHORT, "sample", lambda rate, *rest: rates.append(rate) or sample(rate, *rest)
    )

    async def script(body, reply):
        if rates[-1] <= 500:
            return "emulate"
        await reply.write(b"{}", 429, "application/json", last=True)

    backend.script = script
    assert (await run(backend, sweep=True))["goodput"] == pytest.approx(500, rel=0.05)


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    ("name", "unreported"), [("dynamo", ["max_model_len", "kv_tokens"]), ("sglang", ["kv_tokens"])]
)
async def test_a_fitted_profile_names_the_sizes_that_its_server_did_not_report(
    stack, name, unreported
):
    target = Target((await start_engine(stack, name)).url, Calling())
    profile = await fit_profile(target, ProgressLine())
    target.pool.close()
    assert profile.notes == tuple(
        f"The server does not report {key}, so its value is a placeholder: set it."
        for key in unreported
    )


def test_a_fitted_profile_gives_back_the_times_it_was_fitted_to():
    prefills = [(n, 1000 * A100.step_seconds(n, 1, n * n / 2, 0)) for n in (256, 1024, 4096, 16384)]
    loads = [(1, 64), (4, 256), (16, 1024), (1, 16384), (4, 65536)]
    decodes = [(n, kv, 1000 * A100.step_seconds(n, n, 0, kv)) for n, kv in loads]
    fitted = profile_from_times("mine", prefills, decodes)
    for step in ((64, 64, 0, 100_000), (2048, 10, 2e6, 10_000), (300, 50, 1e5, 50_000)):
        assert fitted.step_seconds(*step) == pytest.approx(A100.step_seconds(*step), rel=0.05)


async def test_an_unstreamed_request_with_tools_is_judged_by_its_whole_time(stack):
    backend = await stack.backend()
    target = Target(backend.url, Calling(tools=True))
    await target.prepare()
    # No first token could be in time for either. The first has time to spare after that.
    slos = synthetic.slo("spare", 1e-6, 60_000), synthetic.slo("none", 1e-6, 1e-3)
    load = Sender(target, Script([Request(300, 30, slo=slo, streamed=False) for slo in slos]))
    backend.core.prompt_tokens.clear()
    await load.run()
    target.pool.close()
    summary = summarise(load.outcomes)
    assert summary["attainment_by_class"] == {"spare": 1, "none": 0} and not summary["errors"]
    assert summary["ttft_s"]["p50"] is None and summary["end_to_end_s"]["p50"] > 0
    assert backend.core.prompt_tokens.total() == 600
    assert [bool(leg["tools"]) for leg in backend.legs] == [True]  # Only the trial was streamed.
