"""One timed server, with speculative decoding, a CPU tier and little KV."""

import json
from dataclasses import replace
from ipaddress import ip_address
from types import SimpleNamespace
from uuid import uuid4

import httpx
import numpy
import psutil
import pytest

from gateway.lab.hardware.profile import A100
from loadtests.rig import PLAIN_HTTP, Rig, metric
from loadtests.timed.fleet import Timed
from loadtests.timed.lag import read_lag
from loadtests.timed.model import write_model
from loadtests.timed.plugin.text import Sequence, Writer
from tests.timed.servers import ask, chat, imported, said

pytestmark = pytest.mark.timeout(900)

SMALL = replace(A100, kv_tokens=4096, draft_tokens=3, draft_acceptance=0.7)


@pytest.fixture(scope="module")
def server():
    with Rig() as rig:
        (url,) = Timed(1, SMALL, offload=16_384).start_on(rig)
        yield SimpleNamespace(url=url, folder=rig.folders[url], processes=rig.family(url))


def test_draft_tokens_are_kept_and_change_no_text(server, tmp_path):
    prompt = list(range(100))
    config = json.loads((write_model(tmp_path, 200) / "config.json").read_text())
    body = {"prompt": prompt, "max_tokens": 60, "ignore_eos": True, "return_token_ids": True}
    reply = httpx.post(f"{server.url}/v1/completions", json=body, **PLAIN_HTTP).json()
    writer = Writer(numpy.zeros((1, 200), numpy.uint64), config["answer_token_ids"], 200, 0)
    params = SimpleNamespace(min_tokens=0, allowed_token_ids=None, eos_token_id=None)
    plain = Sequence(list(prompt), len(prompt), [0], params)
    for count in [len(prompt)] + [1] * 59:
        writer.forward(plain, count, drafts=0)
    assert reply["choices"][0]["token_ids"] == plain.tokens[len(prompt) :]
    assert metric(server.url, "vllm:spec_decode_num_accepted_tokens_total") > 10


def test_an_evicted_prompt_comes_back_from_the_tier(server):
    body = chat([said(2000)], 8, uuid4().hex)
    expected = ask(server.url, body)
    for _ in range(2):
        ask(server.url, chat([said(2500)], 1))
    before = imported(server.url)
    assert ask(server.url, body) == expected
    assert imported(server.url) - before > 1900


def test_a_prompt_can_hit_blocks_that_its_own_step_writes(server):
    body = {"prompt": [list(range(200))] * 8, "max_tokens": 4, "ignore_eos": True}
    body["cache_salt"] = uuid4().hex
    reply = httpx.post(f"{server.url}/v1/completions", json=body, **PLAIN_HTTP).json()
    assert len({choice["text"] for choice in reply["choices"]}) == 1
    assert not read_lag([server.folder]).wrong_kv


def test_wrong_kv_gives_wrong_text_and_voids_the_run(server):
    body = chat([said(200)], 16, uuid4().hex)
    expected = ask(server.url, body)
    assert ask(server.url, body) == expected and not read_lag([server.folder]).wrong_kv
    numpy.memmap(server.folder / "kv", numpy.uint64, "r+")[::64] += 1
    assert ask(server.url, body).text != expected.text
    assert "wrong KV" in read_lag([server.folder]).void


def test_it_listens_only_on_loopback(server):
    sockets = [each for process in server.processes for each in process.net_connections()]
    hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert hosts and all(ip_address(host).is_loopback for host in hosts)
