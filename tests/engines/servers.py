r"""Starts real engines on a CPU, with SmolLM2-135M-Instruct. Each needs its variable set.

llama.cpp and Ollama: TAICHI_TEST_GGUF is the model's file. `llama-server` must be on the path, and
`ollama` is tested if it is too.

MLX: TAICHI_TEST_MLX is a Python that has it, and TAICHI_TEST_MLX_MODEL the folder `smol`:

    pip install 'mlx[cpu]' mlx-lm==0.32.2
    mlx_lm.convert --hf-path HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --mlx-path smol

SGLang: TAICHI_TEST_SGLANG is `sglang/bin/python`. Its wheel asks for CUDA, so its dependencies are
installed by name. It is not changed, but no_kernels/ stands in for its package of compiled kernels.
That holds on x86 without AMX, where it computes with plain PyTorch.

    micromamba create -p ./sglang -c conda-forge python=3.11 'torchvision=0.28=cpu*'
    sglang/bin/pip install --no-deps sglang==1.0.1 triton==3.7.1 xgrammar==0.2.9 \
        compressed-tensors==0.18.0
    sglang/bin/pip install transformers==5.19.0 openai==2.8.0 openai-harmony==0.0.4 \
        apache-tvm-ffi==0.1.11 aiohttp anthropic blake3 dill distro einops fastapi gguf \
        interegular IPython jsonschema loguru meteorjson msgspec nvidia-ml-py \
        partial_json_parser prometheus-client psutil pybase64 python-multipart pyzmq requests \
        scipy sentencepiece setproctitle soundfile tiktoken uvicorn uvloop watchfiles xxhash \
        zstandard
"""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from gateway.lab.processes import free_port

GGUF, SGLANG, MLX, MLX_MODEL = (
    os.environ.get(f"TAICHI_TEST_{name}") for name in ("GGUF", "SGLANG", "MLX", "MLX_MODEL")
)
_GIVEN = {
    "llama.cpp": GGUF,
    "ollama": GGUF and shutil.which("ollama"),
    "sglang": SGLANG,
    "mlx": MLX,
}
NAMED = [name for name, given in _GIVEN.items() if given]
# MLX has no flag to name its model, so the others take its name.
MODEL = "default_model"
ADMIN = {"x-api-key": "admin"}
_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HERE = Path(__file__).parent
_TEMPLATE = _HERE.parent / "real/chat_template.jinja"


def on(*engines):
    """Runs a test on those of these engines that are named, or on all."""
    return pytest.mark.parametrize("engine", [n for n in NAMED if n in (engines or NAMED)])


class Servers(ExitStack):
    """The tests share them, since SGLang takes a minute to start."""

    def __init__(self, processes, folder):
        super().__init__()
        self.processes, self._folder, self._urls = processes, folder, {}

    def backend(self, engine, number=0):
        if self._urls.get((engine, number)) not in self.processes.children:
            start = getattr(self, "_" + engine.replace(".", "_"))
            self._urls[engine, number] = start(free_port())
        return self._urls[engine, number]

    def gateway(self, engine):
        if engine not in self._urls:
            self._urls[engine] = start_gateway(self.processes, self.backend(engine))
        return self._urls[engine]

    def _serve(self, command, port, path="/health", **environment):
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        url = self.processes.start_other(command, port, {"OMP_NUM_THREADS": "1"} | environment)
        self.processes.wait_until_up(url, path=path, within=600)
        return url

    def _llama_cpp(self, port):
        flags = f"--alias {MODEL} -np 2 -t 1 --offline".split()
        return self._serve(["llama-server", "-m", GGUF, *flags], port)

    def _ollama(self, port):
        environment = {
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "HOME": str(self._folder),
        }
        url = self.processes.start_other(["ollama", "serve"], port, environment)
        self.processes.wait_until_up(url, path="/api/version")
        # Asked to stop, it ends its runner too.
        self.callback(self.processes.children[url].wait)
        self.callback(self.processes.children[url].terminate)
        (self._folder / "Modelfile").write_text(f"FROM {GGUF}\nPARAMETER num_thread 1\n")
        command = ["ollama", "create", MODEL, "-f", self._folder / "Modelfile"]
        subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)
        return url

    def _sglang(self, port):
        flags = f"""
            --model-path {_WEIGHTS} --served-model-name {MODEL} --tool-call-parser hermes
            --device cpu --attention-backend torch_native --dtype float32 --sleep-on-idle
            --max-total-tokens 6000 --max-running-requests 8 --enable-metrics
        """.split()
        command = [SGLANG, "-m", "sglang.launch_server", *flags, "--chat-template", _TEMPLATE]
        on_a_cpu = {"SGLANG_USE_CPU_ENGINE": "1", "PYTHONPATH": str(_HERE / "no_kernels")}
        # /health would wait for a token, and /ready only for the end of its warm-up.
        return self._serve(command, port, "/ready", GLOO_SOCKET_IFNAME="lo", **on_a_cpu)

    def _mlx(self, port):
        # It chooses its tool parser by the words in the template.
        template = "{# tool_call.name #}" + _TEMPLATE.read_text()
        command = [MLX, "-m", "mlx_lm", "server", "--model", MLX_MODEL, "--chat-template", template]
        return self._serve(command, port)


def start_gateway(processes, *backends):
    flags = [part for url in backends for part in ("--backend", url)]
    url = processes.start("serve", *flags, "--admin-key", "admin")
    processes.wait_until_up(url, path="/ready")
    return url
