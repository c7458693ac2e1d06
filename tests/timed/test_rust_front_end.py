"""The cuts that vLLM's Rust front end allows give the text of a direct call to it."""

import httpx
import pytest

from loadtests.rig import PLAIN_HTTP, Rig
from loadtests.timed.fleet import Timed
from tests.timed.conftest import SLOW_PREFILL
from tests.timed.servers import Servers, ask, chat, completion, computed, endless, imported, said

pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("no_wrong_kv")]

LENGTH = 600
PROMPT = [said(LENGTH)]


@pytest.fixture(scope="module")
def pair():
    with Rig() as rig:
        urls = Timed(2, SLOW_PREFILL, rust=True).start_on(rig)
        (model,) = httpx.get(f"{urls[0]}/v1/models", **PLAIN_HTTP).json()["data"]
        assert model["owned_by"] == "vllm-frontend-rs"
        yield Servers(rig, urls)


def listed(servers):
    """It does not show its connector's role."""
    roles = zip(servers.urls, ("prefill", "decode"), strict=True)
    return [{"url": url, "role": role, "transfer": "both"} for url, role in roles]


def test_hand_offs(servers):
    first, second = servers.urls
    with servers.gateway(listed(servers), policy="disaggregated") as gateway:
        for asking in (chat, completion):
            expected = ask(first, asking(PROMPT, 20))
            for stream in (False, True):
                had_imported, had_computed = imported(second), computed(second)
                assert ask(gateway.url, asking(PROMPT, 20), stream) == expected
                assert imported(second) - had_imported >= LENGTH - 1
                assert computed(second) - had_computed < 64
        assert gateway.count("handoffs", outcome="transferred") == 4
        servers.assert_no_block_is_held()


# It is last, so that no test waits for its server to start again.
def test_a_completion_migrates_and_fails_over(servers):
    with servers.gateway(listed(servers), policy="aggregated") as gateway:
        with endless(gateway.url, PROMPT, completion) as read:
            read(10)
            source = gateway.request()[0]
            target = servers.other(source)
            had_imported = imported(target)
            gateway.admin("drain", source)
            read(gateway.tokens_once_on(target))
            assert imported(target) - had_imported >= LENGTH + 10
            gateway.admin("undrain", source)
            servers.kill(target)
            text = read(tokens := gateway.tokens_once_on(source))
        assert gateway.count("moves", reason="drain", way="kv") == 1
        assert gateway.count("moves", reason="failover") == 1
    assert text == ask(source, completion(PROMPT, tokens)).text
