"""The Compose files are valid, and their commands and config work as local processes."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from redis import Redis

from gateway.lab.processes import free_port
from tests.support.collector import collector, wait_for
from tests.support.stack import chat

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "files", [["docker-compose.yml"], ["docker-compose.yml", "docker-compose.gpu.yml"]]
)
def test_it_is_valid_with_pinned_images_and_ports_on_loopback(program, files):
    command = [
        program("docker-compose"),
        *(part for file in files for part in ("-f", file)),
        *("--profile", "monitoring", "config"),
    ]
    services = yaml.safe_load(subprocess.check_output(command, cwd=ROOT))["services"]
    assert ("vllm-1" in services) == (len(files) == 2)
    assert {"prometheus", "grafana"} <= services.keys()
    for service in services.values():
        mounts = [each["source"] for each in service.get("volumes", ()) if each["type"] == "bind"]
        assert all(Path(source).exists() for source in mounts)
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+", service["image"])
        assert all("127.0.0.1" in str(port) for port in service.get("ports", ()))
    for flag in services.get("vllm-1", {}).get("command", ()):
        if flag.startswith("--kv-transfer-config="):
            assert json.loads(flag.partition("=")[2])["kv_connector"] == "NixlConnector"


def test_the_same_commands_and_config_serve_a_request(processes, start_redis, http, tmp_path):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    config = (ROOT / "config/compose.yaml").read_text().replace("0.0.0.0", "127.0.0.1")
    redis_url, _ = start_redis()
    config = config.replace("redis://redis:6379/0", redis_url)
    (mounted,) = (v for v in services["gateway"]["volumes"] if v.startswith("batches:"))
    config = config.replace(mounted.removeprefix("batches:"), str(tmp_path / "batches"))
    for name in (name for name in services if name.startswith("backend-")):
        port, command = free_port(), services[name]["command"]
        processes.start(*(part.replace("0.0.0.0", "127.0.0.1") for part in command), port=port)
        config = config.replace(f"{name}:{command[-1]}", f"127.0.0.1:{port}")
    processes.wait_until_up(*list(processes.children)[1:])
    (tmp_path / "compose.yaml").write_text(config)
    command = [
        part.replace("/etc/taichi", str(tmp_path)) for part in services["gateway"]["command"]
    ]

    with collector() as (collector_url, exports):
        environment = {
            key: value.replace("http://jaeger:4318", collector_url)
            for key, value in services["gateway"]["environment"].items()
            if value is not None
        }
        url = processes.start(*command, environment=environment)
        processes.wait_until_up(url, path="/ready")
        answer = http.post(f"{url}/v1/chat/completions", json=chat())
        assert answer.json()["choices"][0]["finish_reason"] == "stop"
        assert http.get(f"{url}/v1/batches").is_success and (tmp_path / "batches").is_dir()
        with Redis.from_url(redis_url) as redis:
            wait_for(lambda: redis.keys("taichi:v1:default:slack:*"))
        processes.children[url].terminate()
        assert processes.children[url].wait(30) == 0

    # Spans leave in batches, on a timer.
    resources = ExportTraceServiceRequest.FromString(b"".join(exports)).resource_spans
    assert all("taichi-gateway" in str(each.resource) for each in resources)
    assert "hand-off" in [span.name for each in resources for span in each.scope_spans[0].spans]


@pytest.mark.parametrize("key", [None, "secret"])
def test_a_key_is_passed_on_only_if_it_is_set(program, monkeypatch, key):
    monkeypatch.setenv("TAICHI_API_KEY", key) if key else monkeypatch.delenv(
        "TAICHI_API_KEY", False
    )
    printed = subprocess.check_output([program("docker-compose"), "config"], cwd=ROOT)
    gateway = yaml.safe_load(printed)["services"]["gateway"]
    assert gateway["environment"].get("TAICHI_API_KEY") == key and "--no-auth" in gateway["command"]
