"""Whole examinations. Doctor times backends, so all but the last run in virtual time."""

import asyncio
import json
import sys
from random import Random

import msgspec
import pytest

from gateway.cli.main import build_parser
from gateway.cli.serve import settings_from
from gateway.doctor.examine import examine
from gateway.lab.emulator.core import Core
from gateway.lab.hardware.profile import A100
from gateway.lab.processes import free_port
from tests.support.collector import collector

BUFFERS = "proxy_ignore_headers X-Accel-Buffering; gzip on; gzip_types text/event-stream;"


async def doctor(*flags):
    arguments = build_parser().parse_args(["doctor", "--tokenizer", "none", *flags])
    rounds = examine(settings_from(arguments, {}), arguments.through, None)
    findings = [each async for found in rounds for each in found]
    assert all(each.fix for each in findings if each.status in ("failed", "warning"))
    return msgspec.to_builtins(findings)


def listed(*backends):
    return [part for backend in backends for part in ("--backend", backend.url)]


def failures(findings):
    return {
        each["check"]: f"{each['detail']} {each['fix']}"
        for each in findings
        if each["status"] == "failed"
    }


@pytest.mark.virtual_time
async def test_a_good_pair_passes_and_kv_is_seen_to_move(stack, monkeypatch):
    pair = [await stack.backend(chunk_size=size, profile=A100.slowed(0.5)) for size in (256, 1024)]
    await stack.start_gateway([pair[0].url])
    with collector() as (endpoint, exports):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
        findings = await doctor(*listed(*pair), "--through", stack.url)
    others = [(each["check"], each["status"]) for each in findings if each["status"] != "ok"]
    assert others == [("redis", "skipped")] and len(exports) == 1
    details = {(each["check"], each["subject"]): each["detail"] for each in findings}
    assert "1023 tokens moved" in details["transfer", f"{pair[1].name} to {pair[0].name}"]
    assert "GB/s" in details["transfer", f"{pair[0].name} to {pair[1].name}"]
    for backend, size in zip(pair, (256, 1024), strict=True):
        assert details["chunk", backend.name] == f"about {size} tokens"


@pytest.mark.virtual_time
@pytest.mark.parametrize("size", [512, 3000, 8192])
async def test_the_chunk_size_is_found_on_a_busy_host(stack, monkeypatch, size):
    random, reach_engine = Random(size), Core._reach_engine

    def reach_it_late(core, call):
        asyncio.get_running_loop().call_later(random.uniform(0, 0.4), reach_engine, core, call)

    monkeypatch.setattr(Core, "_reach_engine", reach_it_late)
    findings = await doctor(*listed(await stack.backend(chunk_size=size)))
    (detail,) = [each["detail"] for each in findings if each["check"] == "chunk"]
    assert int(detail.split()[1]) == pytest.approx(size, rel=0.1)


@pytest.mark.virtual_time
async def test_each_fault_is_named_with_its_fix(stack, monkeypatch):
    backends = [
        await stack.backend(),
        await stack.backend(connector=None),
        await stack.backend(version="0.36.0"),
        await stack.backend(api_key="other"),
    ]
    nobody = f"127.0.0.1:{free_port()}"
    flags = [*listed(*backends), "--backend", nobody, "--redis", f"redis://:hunter2@{nobody}"]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{nobody}")
    findings = await doctor(*flags, "--tpot-slo", "0.1ms")
    found = failures(findings)
    assert found.keys() == {"reach", "key", "version", "connector", "slo", "redis", "traces"}
    assert '--kv-transfer-config \'{"kv_connector":"NixlConnector"' in found["connector"]
    assert "--backend-key" in found["key"] and "--tpot-slo" in found["slo"]
    assert "hunter2" not in str(findings)


@pytest.mark.virtual_time
async def test_a_link_that_does_not_work(stack):
    pair = [await stack.backend(lease_seconds=0.0001), await stack.backend()]
    assert "VLLM_NIXL_SIDE_CHANNEL_HOST" in failures(await doctor(*listed(*pair)))["transfer"]


async def test_the_command_fails_a_proxy_that_buffers_and_passes_a_redis(
    stack, start_nginx, start_redis, tmp_path, monkeypatch
):
    (backend,) = await stack.fleet(1, api_keys=["k"])
    url = start_nginx(
        f"server {{ listen PORT; location / {{ proxy_pass {stack.url}; {BUFFERS} }} }}"
    )
    (tmp_path / "key").write_text("k\n")
    monkeypatch.setenv("TAICHI_API_KEY_FILE", str(tmp_path / "key"))
    flags = [*listed(backend), "--through", f"{url}/v1/", "--tokenizer", "none"]
    command = [sys.executable, "-m", "gateway", "doctor", "--json", "--redis", start_redis()[0]]
    process = await asyncio.create_subprocess_exec(*command, *flags, stdout=asyncio.subprocess.PIPE)
    report = json.loads((await process.communicate())[0])
    assert (process.returncode, report["ok"]) == (1, False)
    assert any(f["check"] == "redis" and "answers in" in f["detail"] for f in report["findings"])
    found = failures(report["findings"])
    assert found.keys() == {"proxy"} and "proxy_buffering off" in found["proxy"]
