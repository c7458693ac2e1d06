import os
import subprocess

import httpx
import pytest

from gateway.lab.processes import free_port
from tests.support import answers
from tests.support.stack import chat, path_of, streamed

GGUF = os.environ["TAICHI_TEST_GGUF"]
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 60}
BODIES = [chat("Write a long story about a fox.") | GREEDY, {"prompt": "Once upon a time"} | GREEDY]


@pytest.fixture
def http():
    with httpx.Client(timeout=300, trust_env=False) as client:
        yield client


@pytest.fixture
def llama_cpp(program, processes):
    def start():
        flags = [
            "-m",
            GGUF,
            "--alias",
            "m",
            "--host",
            "127.0.0.1",
            "-np",
            "2",
            "-t",
            "1",
            "--offline",
        ]
        url = processes.start_other(
            [program("llama-server"), *flags, "--port", str(port := free_port())], port
        )
        processes.wait_until_up(url)
        return url

    return start


@pytest.fixture
def ollama(request, program, processes, tmp_path):
    def start():
        port = free_port()
        environment = {
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "HOME": str(tmp_path),
        }
        url = processes.start_other([program("ollama"), "serve"], port, environment)
        processes.wait_until_up(url, path="/api/version")
        # Asked to stop, it ends its runner too.
        request.addfinalizer(processes.children[url].wait)
        request.addfinalizer(processes.children[url].terminate)
        (tmp_path / "Modelfile").write_text(f"FROM {GGUF}\n")
        command = ["ollama", "create", "m", "-f", tmp_path / "Modelfile"]
        subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)
        return url

    return start


def gateway(processes, *backends):
    flags = [part for url in backends for part in ("--backend", url)]
    url = processes.start("serve", *flags, "--admin-key", "admin")
    processes.wait_until_up(url, path="/ready")
    return url


def summary(response):
    """Ollama repeats the role in each chunk, and llama.cpp has no usage chunk in a completion."""
    assert response.status_code == 200, response.text
    if response.headers["content-type"].startswith("application/json"):
        return answers.from_whole(response.json())
    *chunks, done = answers.events(response.content)
    assert done == "[DONE]" and len({chunk["id"] for chunk in chunks}) == 1
    usage = [chunk["usage"] for chunk in chunks if chunk.get("usage")][-1]
    return answers.from_whole(
        {"choices": [c for chunk in chunks for c in chunk["choices"]], "usage": usage}
    )


@pytest.mark.parametrize("engine", ["llama_cpp", "ollama"])
def test_answers_equal_a_direct_calls(request, processes, http, engine):
    backend = request.getfixturevalue(engine)()
    url = gateway(processes, backend)
    (shown,) = http.get(f"{url}/admin/status", headers={"x-api-key": "admin"}).json()["backends"]
    assert shown["engine"] == engine.replace("_", ".")
    for body in (*BODIES, *map(streamed, BODIES)):
        body = body | {"max_tokens": 12}
        through, direct = (summary(http.post(u + path_of(body), json=body)) for u in (url, backend))
        assert through == direct and through.text


@pytest.mark.parametrize("body", [*map(streamed, BODIES)], ids=["chat", "completion"])
def test_killing_one_llama_cpp_of_two_still_gives_the_whole_answer(
    processes, llama_cpp, http, body
):
    backends = {llama_cpp(), llama_cpp()}
    url, data, killed = gateway(processes, *backends), b"", None
    with http.stream("POST", url + path_of(body), json=body) as response:
        for piece in response.iter_bytes():
            data += piece
            if data.count(b"data:") > 10 and not killed:
                status = http.get(f"{url}/admin/status", headers={"x-api-key": "admin"}).json()
                processes.kill(killed := f"http://{status['requests'][0]['backend']}")
    (survivor,) = backends - {killed}
    assert 'reason="failover"' in http.get(f"{url}/metrics").text
    through = httpx.Response(200, headers=response.headers, content=data)
    assert summary(through) == summary(http.post(survivor + path_of(body), json=body))
