"""A real process through rotated secrets, bad edits, a full disk and a dead collector."""

import json
import resource
import signal
import socket
from contextlib import suppress

import httpx
import psutil
import pytest

from gateway.backends.metrics_text import samples
from gateway.lab.processes import Processes
from tests.support.collector import wait_for
from tests.support.stack import PLAIN_HTTP


class Served:
    """It has no backends, which keys, reloads and logs do not need."""

    def __init__(self, folder, processes, http):
        self.folder, self._processes, self._http = folder, processes, http

    def write(self, text):
        (self.folder / "config.yaml").write_text(f"version: 1\nadmin_key: admin\n{text}")

    def start(self, text, *flags, **environment):
        self.write(text)
        config = str(self.folder / "config.yaml")
        self.url = self._processes.start(
            "serve", "--config", config, *flags, environment=environment
        )
        self._processes.wait_until_up(self.url)
        self.process = self._processes.children[self.url]

    def get(self, path, key):
        return self._http.get(self.url + path, headers={"x-api-key": key})

    def takes(self, key):
        return self.get("/v1/models", key).status_code != 401

    def add_a_line(self, name):
        self._http.post(f"{self.url}/v1/completions", content=b"{", headers={"x-request-id": name})

    def metric(self, name, **labels):
        found = samples(self.get("/metrics", "").text, f"taichi_{name}")
        return sum(value for have, value in found if labels.items() <= have.items())

    def reloads(self, outcome):
        return self.metric("config_reloads_total", outcome=outcome)

    def replicas(self, count):
        """Waits until that many have answered."""
        seen = set()

        def look():
            with suppress(httpx.TransportError):
                seen.add(self.get("/admin/status", "admin").json()["replica"])
            return len(seen) == count

        wait_for(look)
        return seen

    @property
    def said(self):
        return (self.folder / "output").read_text()


@pytest.fixture
def served(tmp_path, http):
    with (
        (tmp_path / "output").open("ab") as output,
        Processes(output) as processes,
    ):
        yield Served(tmp_path, processes, http)


def test_a_key_file_that_changes_is_read_again(served, tmp_path):
    def mount(name, key):
        (tmp_path / key).write_text(key)
        (tmp_path / "next").symlink_to(tmp_path / key)
        (tmp_path / "next").replace(tmp_path / name)

    mount("api", "old")
    mount("admin", "former")
    served.start(f"api_keys: {{file: {tmp_path}/api}}", TAICHI_ADMIN_KEY_FILE=f"{tmp_path}/admin")
    assert served.takes("old") and served.get("/admin/status", "former").is_success
    mount("api", "new")
    wait_for(lambda: served.takes("new"))
    mount("admin", "latter")
    wait_for(lambda: served.get("/admin/status", "latter").is_success)
    assert not (served.takes("old") or served.get("/admin/status", "former").is_success)


def test_reloading_outlives_a_failure_and_tries_again_by_itself(served, tmp_path):
    served.start("api_keys: old")
    served.write(f"api_keys: new\nrequest_log: {'x' * 300}")
    wait_for(lambda: served.reloads("failed") == 1 and "too long" in served.said)
    served.write(f"api_keys: new\nrequest_log: {tmp_path}/later/log")
    wait_for(lambda: served.reloads("failed") == 2)
    assert served.takes("old")
    (tmp_path / "later").mkdir()
    wait_for(lambda: not served.takes("old"))
    assert served.reloads("failed") == 2


def test_the_request_log_rotates_while_the_config_is_wrong(served, tmp_path):
    served.start(f"request_log: {(log := tmp_path / 'log')}")
    served.write("policy: fastest")
    wait_for(lambda: served.reloads("failed"))
    log.rename(tmp_path / "log.1")
    served.process.send_signal(signal.SIGHUP)
    wait_for(log.exists)


def test_a_new_worker_starts_from_the_last_good_config(served):
    served.start("api_keys: first", "--workers", "2")
    old = served.replicas(2)
    served.write("api_keys: second")
    wait_for(lambda: served.reloads("applied") == 2)
    served.write("api_keys: third\npolicy: fastest")
    wait_for(lambda: served.reloads("failed") == 2)
    for worker in psutil.Process(served.process.pid).children():
        worker.kill()
        worker.wait(30)
    assert not served.replicas(2) & old
    assert [served.takes(key) for key in ("first", "second", "third")] == [False, True, False]
    served.write("api_keys: third")
    wait_for(lambda: served.reloads("applied") == 4)
    assert served.takes("third")
    served.process.send_signal(signal.SIGHUP)
    wait_for(lambda: served.reloads("applied") == 6)
    served.process.terminate()
    assert served.process.wait(30) == 0 and "Traceback" not in served.said


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux")
def test_both_logs_recover_from_a_full_disk(served, tmp_path):
    def leave_room(size):
        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    (log := tmp_path / "log").write_text('{"version":1,"time')
    served.start(f"request_log: {log}")
    served.add_a_line("before")
    wait_for(lambda: "before" in log.read_text())
    with (tmp_path / "output").open("a") as output:
        output.write("." * (log.stat().st_size - len(served.said) - 1) + "\n")
    leave_room(room := log.stat().st_size + 10)
    served.add_a_line("torn")
    served.process.send_signal(signal.SIGHUP)
    wait_for(lambda: served.metric("request_log_dropped_total") == 2)
    wait_for(lambda: len(served.said) >= room)
    leave_room(resource.RLIM_INFINITY)
    with log.open("a") as another_worker:
        another_worker.write('{"request_id": "other"}\n')
    served.add_a_line("after")
    wait_for(lambda: "after" in log.read_text())
    crashed, before, torn, *later = log.read_text().splitlines()
    assert (crashed, torn) == ('{"version":1,"time', '{"version')
    ids = [json.loads(line)["request_id"] for line in (before, *later)]
    assert ids == ["before", "other", "after"]
    served.write("policy: aggregated")
    wait_for(lambda: "policy is aggregated" in served.said and "were lost" in served.said)
    assert all(line[10:11] in ("", " ", ".") for line in served.said.splitlines())


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_collector_that_never_answers_does_not_hold_up_the_exit(served, protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        served.start(
            "",
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}",
            OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
            OTEL_EXPORTER_OTLP_TIMEOUT="600",
        )
        served.add_a_line("traced")
        served.process.terminate()
        assert served.process.wait(15) == 0
    assert "last spans are dropped" in served.said


@pytest.mark.parametrize(
    ("whole", "cut_short"),
    [
        ("policy: taichi\ntenants:\n  red: {keys: k}", "policy: taichi"),
        ("no_auth: true\napi_keys: k", "no_auth: true"),
        ("api_keys:\n- k\n- key: stranger\n  revoked: true", "api_keys:\n- k\n- key: stranger"),
    ],
)
def test_a_config_that_is_cut_short_lets_nobody_in(served, whole, cut_short):
    served.start(whole)
    served.write(cut_short)
    wait_for(lambda: served.reloads("failed") + served.reloads("applied"))
    assert (
        not served.takes("stranger") and served.takes("k") and served.metric("config_behind") == 1
    )
    served.write(whole)
    wait_for(lambda: not served.metric("config_behind"))


def test_a_worker_that_is_out_of_descriptors_drops_a_key_at_once_and_the_rest_later(
    served, tmp_path
):
    served.start("api_keys: old", "--workers", "2")
    served.replicas(2)
    workers = psutil.Process(served.process.pid).children()
    limits = workers[0].rlimit(resource.RLIMIT_NOFILE)
    for_good = httpx.Limits(keepalive_expiry=None)
    with httpx.Client(base_url=served.url, timeout=60, limits=for_good, **PLAIN_HTTP) as kept_open:
        kept_open.get("/metrics")
        for worker in workers:
            worker.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        served.write(f"api_keys: new\npolicy: aggregated\nrequest_log: {tmp_path}/log")
        wait_for(lambda: served.said.count("The old config stays") == 2)
        assert kept_open.get("/v1/models", headers={"x-api-key": "old"}).status_code == 401
    workers[0].rlimit(resource.RLIMIT_NOFILE, limits)
    wait_for(lambda: "Reloaded the config" in served.said)
    workers[1].rlimit(resource.RLIMIT_NOFILE, limits)
    wait_for(lambda: served.said.count("Reloaded the config") == 2)
    wait_for(lambda: not served.metric("config_behind"))
    assert not served.takes("old")
