"""The manifests give real vLLM time, a token, its weights, a fast link and a collector."""

import json
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml

ROOT = Path(__file__).parents[2]


@pytest.fixture
def compose(program):
    files = "-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"
    built = subprocess.check_output([program("docker-compose"), *files, "config"], cwd=ROOT)
    return yaml.safe_load(built)["services"]


@pytest.fixture
def kubernetes(program):
    def build(variant):
        command = [program("kustomize"), "build", ROOT / "config/kubernetes" / variant]
        built = yaml.safe_load_all(subprocess.check_output(command))
        return {(r["kind"], r["metadata"]["name"]): r for r in built}

    return build


def pod(resources, name):
    return resources["Deployment", name]["spec"]["template"]["spec"]


def variables(container):
    return {each["name"]: each for each in container["env"]}


def test_vllm_gets_its_batch_limits_and_the_role_that_imports_safely(compose, kubernetes):
    (container,) = pod(kubernetes("base"), "vllm")["containers"]
    for arguments in (container["args"], compose["vllm-1"]["command"]):
        flags = dict(each.split("=", 1) for each in arguments if "=" in each)
        assert (flags["--max-num-batched-tokens"], flags["--max-num-seqs"]) == ("2048", "256")
        assert json.loads(flags["--kv-transfer-config"])["kv_role"] == "kv_consumer"


def test_composes_engines_can_copy_from_gpu_to_gpu(compose):
    one, other = compose["vllm-1"], compose["vllm-2"]
    assert one["pid"] == other["pid"] and one["ipc"] == other["ipc"] == "host"
    assert one["pid"].removeprefix("service:") in compose.keys() - {"vllm-1", "vllm-2"}
    for engine, own in ((one, "0"), (other, "1")):
        (devices,) = engine["deploy"]["resources"]["reservations"]["devices"]
        assert devices["device_ids"] == ["0", "1"]
        assert engine["environment"]["CUDA_VISIBLE_DEVICES"] == own


def test_the_rdma_variant_gives_each_engine_a_device(kubernetes):
    resources = kubernetes("rdma")
    kubernetes_validate.validate(resources["Deployment", "vllm"], "1.33", strict=True)
    (container,) = pod(resources, "vllm")["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/ib": 1}
    assert container["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}


def test_compose_waits_for_a_gated_model(compose):
    for name in ("gateway", "vllm-1", "vllm-2"):
        assert compose[name]["healthcheck"]["start_period"] == "30m0s"
        assert compose[name]["healthcheck"]["test"] and "HF_TOKEN" in compose[name]["environment"]


def test_kubernetes_waits_for_a_gated_model_and_keeps_its_weights(kubernetes):
    resources = kubernetes("base")
    vllm = pod(resources, "vllm")
    (container,) = vllm["containers"]
    loading = 10 * container["startupProbe"]["failureThreshold"]
    assert int(variables(container)["VLLM_ENGINE_READY_TIMEOUT_S"]["value"]) >= loading > 600
    for name in ("vllm", "taichi-gateway"):
        assert resources["Deployment", name]["spec"]["progressDeadlineSeconds"] > loading
        token = variables(pod(resources, name)["containers"][0])["HF_TOKEN"]
        assert token["valueFrom"]["secretKeyRef"]["optional"]
    mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
    volumes = {each["name"]: each for each in vllm["volumes"]}
    claim = volumes[mounts[variables(container)["HF_HOME"]["value"]]]["persistentVolumeClaim"]
    assert ("PersistentVolumeClaim", claim["claimName"]) in resources


def collector_of(gateway, engine, arguments):
    """Unlike the gateway, vLLM adds no path, and speaks gRPC unless this one variable says not."""
    endpoint = gateway["OTEL_EXPORTER_OTLP_ENDPOINT"]
    assert f"--otlp-traces-endpoint={endpoint}/v1/traces" in arguments
    assert engine["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] == "http/protobuf"
    assert engine["OTEL_SERVICE_NAME"] == "vllm"
    return urlsplit(endpoint)


def test_composes_gateway_and_engines_send_their_spans_to_its_jaeger(compose):
    for engine in compose["vllm-1"], compose["vllm-2"]:
        at = collector_of(
            compose["gateway"]["environment"], engine["environment"], engine["command"]
        )
        assert at.port == 4318 and at.hostname not in engine.get("depends_on", ())
        assert compose[at.hostname]["environment"]["JAEGER_LISTEN_HOST"] == "0.0.0.0"


def test_kubernetes_sends_all_spans_to_the_same_jaeger_and_hides_its_page(compose, kubernetes):
    def values(container):
        return {each["name"]: each.get("value") for each in container["env"]}

    resources = kubernetes("base")
    (gateway,), (engine,) = (pod(resources, n)["containers"] for n in ("taichi-gateway", "vllm"))
    at = collector_of(values(gateway), values(engine), engine["args"])
    service, policy, deployment = (
        resources[kind, at.hostname]["spec"] for kind in ("Service", "NetworkPolicy", "Deployment")
    )
    labels = deployment["template"]["metadata"]["labels"]
    assert service["selector"] == policy["podSelector"]["matchLabels"] == labels
    assert [each["port"] for each in service["ports"]] == [at.port] == [4318]
    assert policy["ingress"] == [{"ports": [{"port": at.port}]}]
    (jaeger,) = pod(resources, at.hostname)["containers"]
    assert values(jaeger)["JAEGER_LISTEN_HOST"] == "0.0.0.0"
    assert jaeger["image"] == compose["jaeger"]["image"]
    assert engine["image"] == compose["vllm-1"]["image"]
