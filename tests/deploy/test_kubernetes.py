import asyncio
import os
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from redis import AuthenticationError, Redis

from gateway.config import load_settings
from gateway.lab.processes import free_port
from tests.support.collector import is_listening, wait_for
from tests.support.stack import chat, eventually, streamed

FOLDER = Path(__file__).parents[2] / "config/kubernetes"


@pytest.mark.parametrize("variant", ["base", "autoscaling"])
def test_the_manifests_are_valid_and_run_nothing_as_root(program, variant, tmp_path, monkeypatch):
    built = subprocess.check_output([program("kustomize"), "build", FOLDER / variant])
    resources = {(r["kind"], r["metadata"]["name"]): r for r in yaml.safe_load_all(built)}
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.33", strict=True)
    pods = {
        n: r["spec"]["template"]["spec"]
        for (kind, n), r in resources.items()
        if kind == "Deployment"
    }
    for pod in pods.values():
        assert pod["securityContext"]["runAsNonRoot"]
        assert {"livenessProbe", "readinessProbe"} <= pod["containers"][0].keys()
    assert (("HorizontalPodAutoscaler", "vllm") in resources) == (variant == "autoscaling")

    for name in ("api-key", "admin-key", "backend-key"):
        (tmp_path / name).write_text(f"{name}\n")
    text = resources["ConfigMap", "taichi-gateway"]["data"]["gateway.yaml"]
    (path := tmp_path / "gateway.yaml").write_text(text.replace("/etc/taichi-keys", str(tmp_path)))
    variables = {each["name"]: each for each in pods["taichi-gateway"]["containers"][0]["env"]}
    monkeypatch.setenv(
        "REDIS_URL", variables["REDIS_URL"]["value"].replace("$(REDIS_PASSWORD)", "pw")
    )
    settings = load_settings(path, {})
    assert settings.needs_client_key and ":pw@" in settings.redis.get_secret_value()
    assert pods["taichi-gateway"]["terminationGracePeriodSeconds"] > settings.timeouts.shutdown + 5
    assert resources["Service", "vllm"]["spec"]["clusterIP"] == "None"


def test_the_manifests_redis_needs_a_password_and_will_not_start_without(program, processes):
    deployment = next(yaml.safe_load_all((FOLDER / "base/redis.yaml").read_text()))
    *shell, line = deployment["spec"]["template"]["spec"]["containers"][0]["command"]
    port, path = free_port(), {"PATH": str(Path(program("redis-server")).parent) + ":/bin"}
    command = [*shell, f"{line} --bind 127.0.0.1 --port {port}"]
    assert subprocess.run(command, env=path | {"REDISCLI_AUTH": ""}, timeout=20).returncode
    processes.start_other(command, port, path | {"REDISCLI_AUTH": "pw"})
    wait_for(lambda: is_listening(port))
    with Redis("127.0.0.1", port) as stranger, pytest.raises(AuthenticationError):
        stranger.ping()
    with Redis("127.0.0.1", port, password="pw") as gateway:
        assert gateway.ping()


async def test_the_pre_stop_hook_returns_once_the_pods_streams_have_moved(stack):
    backends = await stack.fleet(policy="aggregated")
    asking = asyncio.create_task(stack.post(streamed(chat(ignore_eos=True))))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated)
    pod, other = sorted(backends, key=lambda backend: not backend.legs)
    environment = {"POD_IP": "127.0.0.1", "VLLM_HTTP_PORT": str(pod.port), "no_proxy": "*"}
    environment |= {"GATEWAY_URL": stack.url, "TAICHI_ADMIN_KEY": "admin\n"}
    hook = await asyncio.create_subprocess_exec(
        sys.executable, FOLDER / "base/drain.py", env=os.environ | environment
    )
    assert await hook.wait() == 0
    assert not pod.core.calls and other.core.calls and not asking.done()
    asking.cancel()
