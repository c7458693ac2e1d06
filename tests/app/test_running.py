"""Real processes: reload, workers, TLS, secrets and shutdown."""

import signal
import ssl
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from redis import Redis

from gateway.backends.metrics_text import samples
from gateway.lab.processes import Processes, free_port
from tests.support import answers
from tests.support.collector import is_listening, wait_for
from tests.support.sizes import long_variant
from tests.support.stack import ADMIN, chat, streamed
from tests.support.world import direct

CHAT = "/v1/chat/completions"
LONG = streamed(chat(max_tokens=100, ignore_eos=True))
SHORT = chat(max_tokens=2)


@pytest.fixture
def backends(emulators):
    return [each.url for each in emulators]


def serve(processes, *flags, **options):
    url = processes.start("serve", "--tokenizer", "none", "--admin-key", "admin", *flags, **options)
    processes.wait_until_up(url, path="/ready")
    return url


def with_patience(folder):
    """Variables for a process. Its store's late answer would have it go by its share of a limit."""
    (folder / "sitecustomize.py").write_text(
        "from gateway.state import base\nbase.PATIENCE = 30\n"
        "from gateway.state import redis_store\nredis_store.TIMEOUT = 30\n"
    )
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}"}


def kill_a_worker(parent):
    worker = psutil.Process(parent.pid).children()[0]
    worker.kill()
    worker.wait(30)


def metric(http, url, name, **labels):
    found = samples(http.get(f"{url}/metrics").text, f"taichi_{name}")
    return sum(value for have, value in found if labels.items() <= have.items())


def is_shutting_down(http, url):
    with suppress(httpx.TransportError):  # A worker with no stream has gone already.
        return http.get(f"{url}/ready").status_code == 503


@contextmanager
def in_mid_answer(emulator, http, url, **options):
    """A stream stands still meanwhile, and must then end whole."""
    emulator.paused = True
    with http.stream("POST", url + CHAT, json=LONG, **options) as response:
        yield
        emulator.paused = False
        assert answers.from_stream(response.read()) == direct(LONG)


def test_a_reload_cuts_no_stream_and_a_bad_config_changes_nothing(
    processes, emulators, backends, http, tmp_path
):
    (config := tmp_path / "config.yaml").write_text(f"version: 1\nbackends: [{backends[0]}]")
    url = serve(processes, "--config", str(config))
    with in_mid_answer(emulators[0], http, url):
        config.write_text(f"version: 1\npolicy: aggregated\napi_keys: k\nbackends: [{backends[1]}]")
        wait_for(lambda: metric(http, url, "config_reloads_total", outcome="applied") == 1)
        config.write_text("version: 1\npolicy: fastest")
        processes.children[url].send_signal(signal.SIGHUP)
        wait_for(lambda: metric(http, url, "config_reloads_total", outcome="failed"))

    def status():
        return http.get(f"{url}/admin/status", headers=ADMIN).json()

    assert status()["policy"] == "aggregated"
    # The old backend is listed until the gateway has seen that it is empty.
    wait_for(lambda: [b["url"] for b in status()["backends"]] == backends[1:])
    assert http.post(url + CHAT, json=SHORT).status_code == 401


@pytest.mark.parametrize("with_redis", [False, pytest.param(True, marks=long_variant)])
def test_workers_share_a_port_a_limit_and_their_metrics(
    processes, emulators, backends, http, tmp_path, start_redis, with_redis
):
    (config := tmp_path / "config.yaml").write_text(
        "version: 1\ntenants: {red: {keys: k, requests_per_minute: 4}, blue: {keys: b}}"
    )
    flags = ["--redis", start_redis()[0]] if with_redis else []
    flags += "--backend", backends[0], "--workers", "2", "--config", str(config)
    url = serve(processes, *flags, environment=with_patience(tmp_path))
    ready = set()

    def both_are_ready():
        status = http.get(f"{url}/admin/status", headers=ADMIN).json()
        ready.update([status["replica"]] * (status["ready"] and len(status["other_replicas"])))
        return len(ready) == 2

    wait_for(both_are_ready)
    codes = [
        http.post(url + CHAT, json=SHORT, headers={"x-api-key": "k"}).status_code for _ in range(20)
    ]
    assert codes == [200] * 4 + [429] * 16
    # A request is counted after its answer has left.
    wait_for(lambda: metric(http, url, "requests_total") == 20)
    parent = processes.children[url]
    kill_a_worker(parent)
    ready.clear()
    wait_for(both_are_ready)
    assert {metric(http, url, "requests_total") for _ in range(10)} == {20}
    with in_mid_answer(emulators[0], http, url, headers={"x-api-key": "b"}):
        parent.terminate()
        wait_for(lambda: is_shutting_down(http, url))
    assert parent.wait(30) == 0


def test_a_dead_or_starting_worker_gets_no_request_and_all_end_with_their_parent(
    processes, backends, http
):
    url = serve(processes, "--backend", backends[0], "--workers", "2")

    def status():
        return http.get(f"{url}/admin/status", headers=ADMIN).json()

    seen = set()

    def one_more_has_answered(count):
        assert http.post(url + CHAT, json=SHORT).is_success
        seen.add(status()["replica"])
        return len(seen) == count

    wait_for(lambda: one_more_has_answered(2))
    kill_a_worker(processes.children[url])
    wait_for(lambda: one_more_has_answered(3))
    processes.kill(url)
    wait_for(lambda: not is_listening(int(url.rpartition(":")[2])))


def test_tls_on_both_sides_with_a_client_certificate(
    processes, backends, http, tmp_path, certificate
):
    """The inner gateway stands for a backend that speaks TLS."""
    files = "{{cert: {0}, key: {1}, ca: {0}}}".format(*certificate)
    (inner := tmp_path / "inner.yaml").write_text(
        f"version: 1\ntls: {files}\nbackends: [{backends[0]}]"
    )
    port = free_port()
    processes.start("serve", "--config", str(inner), "--tokenizer", "none", port=port)
    (outer := tmp_path / "outer.yaml").write_text(f"version: 1\nbackend_tls: {files}")
    url = serve(processes, "--config", str(outer), "--backend", f"https://127.0.0.1:{port}")
    assert answers.from_response(http.post(url + CHAT, json=streamed(SHORT))).finish_reason
    without_one = ssl.create_default_context(cafile=certificate[0])
    with pytest.raises(httpx.TransportError):
        httpx.get(f"https://127.0.0.1:{port}/health", verify=without_one, trust_env=False)


def test_secrets_come_from_files_and_variables_and_show_nowhere(http, tmp_path, start_redis):
    (tmp_path / "backend").write_text("\ufeffhunter1\r\n")
    (tmp_path / "admin").write_text("hunter2\n")
    redis = start_redis(None, "--requirepass", "hunter3")[0].replace("//", "//:hunter3@")
    text = f"version: 1\nbackend_key: {{file: {tmp_path}/backend}}\napi_keys: [{{env: KEY}}]"
    (config := tmp_path / "config.yaml").write_text(
        f"{text}\nredis: {{env: STORE}}\nrequest_log: {tmp_path}/log"
    )
    environment = {
        "TAICHI_ADMIN_KEY_FILE": str(tmp_path / "admin"),
        "KEY": "hunter4",
        "STORE": redis,
    }
    with (tmp_path / "output").open("wb") as output, Processes(output) as processes:
        backend = processes.start("emulate", "--api-key", "hunter1")
        url = processes.start(
            "serve", "--config", str(config), "--backend", backend, environment=environment
        )
        processes.wait_until_up(url, path="/ready")
        assert http.post(
            url + CHAT, json=chat("hunter5", max_tokens=2), headers={"x-api-key": "hunter4"}
        ).is_success
        pages = [
            http.get(url + path, headers={"x-api-key": "hunter2"})
            for path in ("/admin/status", "/admin/dashboard", "/metrics")
        ]
        with Redis.from_url(redis) as store:
            wait_for(store.keys)  # It has got in with its password.
        processes.children[url].terminate()
        processes.children[url].wait(30)
    shown = [page.text for page in pages] + [
        (tmp_path / name).read_text() for name in ("output", "log")
    ]
    assert all(shown) and "hunter" not in "".join(shown)


def test_a_log_that_nobody_reads_stops_no_request(backends, http):
    with Processes(subprocess.PIPE) as processes:
        url = serve(processes, "--backend", backends[0], "--request-log", "/dev/stdout")
        for _ in range(400):
            http.post(url + CHAT, content=b"{", headers={"x-request-id": "x" * 200})
        assert http.post(url + CHAT, json=SHORT).is_success
