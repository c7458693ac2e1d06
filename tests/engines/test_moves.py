"""A drain and a failover in mid-answer, on the engines that can go on from token ids."""

from contextlib import ExitStack

import pytest

from gateway.backends.metrics_text import samples
from tests.engines.reading import seen_in
from tests.engines.servers import ADMIN, MODEL, on, start_gateway
from tests.support.collector import wait_for
from tests.support.stack import chat, path_of, streamed

pytestmark = pytest.mark.timeout(900)

GREEDY = {"model": MODEL, "temperature": 0}
LIMITED = {"max_tokens": 50, "ignore_eos": True}


def bodies_for(engine):
    """SGLang's chat has no limit, since its KV is smaller than the context that it lists."""
    ending = {"stop": "forest"} if engine == "sglang" else LIMITED
    story = chat("Write a long story about a fox.", **ending)
    return [streamed(body | GREEDY) for body in (story, {"prompt": "Once upon a"} | LIMITED)]


@on("llama.cpp", "sglang")
@pytest.mark.parametrize("reason", ["drain", "failover"])
def test_a_chat_and_a_completion_go_on_elsewhere(servers, processes, http, engine, reason):
    staying, leaving = servers.backend(engine), servers.backend(engine, 1)
    url, bodies = start_gateway(processes, staying, leaving), bodies_for(engine)

    def order(action, backend):
        route = f"{url}/admin/backends/{backend.removeprefix('http://')}/{action}"
        return http.post(route, headers=ADMIN).raise_for_status().json()

    def status():
        return http.get(f"{url}/admin/status", headers=ADMIN).json()

    wait_for(lambda: all(backend["up"] for backend in status()["backends"]))
    order("drain", staying)
    with ExitStack() as streams:
        replies = [
            streams.enter_context(http.stream("POST", url + path_of(body), json=body))
            for body in bodies
        ]
        wait_for(lambda: min(each["tokens"] for each in status()["requests"]) > 4, 120)
        order("undrain", staying)
        if reason == "drain":
            assert order("drain?wait=60s", leaving)["empty"]
        else:
            servers.processes.kill(leaving)
        through = [seen_in(reply) for reply in replies if reply.read()]
    moves = samples(http.get(f"{url}/metrics").text, "taichi_moves_total")
    assert sum(count for labels, count in moves if labels["reason"] == reason) == 2
    assert through == [seen_in(http.post(staying + path_of(b), json=b)) for b in bodies]
