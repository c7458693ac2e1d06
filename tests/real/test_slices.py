"""A sliced prefill on real vLLM. Run it with `-s` to see a neighbour's worst pause both ways."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Event
from uuid import uuid4

import pytest

pytestmark = pytest.mark.timeout(900)

WORDS = "apple river stone cloud lantern harbour meadow thunder ".split()
TEXT = " ".join(WORDS[n * n % 7] for n in range(900)) + ". Which word came most often?"


def ask(fleet, url):
    body = {"model": fleet.model, "messages": [{"role": "user", "content": TEXT}]}
    body["return_token_ids"] = True
    body |= {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "cache_salt": uuid4().hex}
    answer = fleet.http.post(f"{url}/v1/chat/completions", json=body).json()
    usage = {name: value for name, value in answer["usage"].items() if value is not None}
    return answer["choices"][0]["token_ids"], usage


def ask_beside_a_stream(fleet, url):
    """Returns the answer, and the stream's median and longest pause."""
    body = {"model": fleet.model, "prompt": "Once", "max_tokens": 3000, "ignore_eos": True}
    times, has_begun, is_over = [], Event(), Event()

    def listen():
        with fleet.http.stream("POST", f"{url}/v1/completions", json=body | {"stream": True}) as r:
            for _ in filter(None, r.iter_lines()):
                times.append(time.monotonic())
                if len(times) == 30:
                    has_begun.set()
                if is_over.is_set():
                    return

    with ThreadPoolExecutor() as threads:
        listening = threads.submit(listen)
        try:
            assert has_begun.wait(120)
            answer = ask(fleet, url)
        finally:
            is_over.set()
        listening.result()
    pauses = sorted(b - a for a, b in pairwise(times))
    return answer, pauses[len(pauses) // 2], pauses[-1]


def test_it_gives_the_same_text_and_usage(fleet, processes, tmp_path):
    backend = fleet.urls[0]
    expected, step, whole = ask_beside_a_stream(fleet, backend)
    config = tmp_path / "gateway.yaml"
    slos = f"ttft: 5m, tpot: {whole:.2f}s, stall: {whole / 3:.2f}s"
    config.write_text(f"version: 1\nclasses: {{chat: {{{slos}}}}}")
    gateway = processes.start("serve", "--backend", backend, "--config", str(config))
    processes.wait_until_up(gateway, path="/ready")
    for _ in range(2):
        ask(fleet, gateway)  # The gateway learns how long a prefill takes here.
    answer, later_step, sliced = ask_beside_a_stream(fleet, gateway)
    slices = fleet.metric(gateway, "taichi_slices_total")
    # Each is given with its own run's step, since the machine's load may have changed.
    print(f"Whole: a step of {step:.2f} s, and a worst pause of {whole:.2f} s.")
    print(f"After {slices:.0f} slices: {later_step:.2f} s, and {sliced:.2f} s.")
    assert answer == expected and slices
