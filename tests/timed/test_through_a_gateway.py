"""Each way in which the gateway cuts a request gives the text of a direct call to vLLM.

The gateway's metrics and vLLM's own counters show that the cut was made.
"""

from uuid import uuid4

import pytest

from loadtests.rig import metric
from tests.timed.servers import ask, chat, computed, endless, imported, said

pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("no_wrong_kv")]

LENGTH = 1500
PROMPT = [said(LENGTH)]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_hand_off(servers, stream):
    first, second = servers.urls
    expected = ask(first, chat(PROMPT, 30))
    roles = [{"url": first, "role": "prefill"}, {"url": second, "role": "decode"}]
    with servers.gateway(roles, policy="disaggregated") as gateway:
        had_imported, had_computed = imported(second), computed(second)
        assert ask(gateway.url, chat(PROMPT, 30), stream) == expected
        assert gateway.count("handoffs", outcome="transferred") == 1
        assert imported(second) - had_imported >= LENGTH
        assert computed(second) - had_computed < 64
        servers.assert_no_block_is_held()


def test_a_migration(servers):
    with servers.gateway(policy="aggregated") as gateway:
        with endless(gateway.url, PROMPT) as read:
            read(10)
            source = gateway.request()[0]
            target = servers.other(source)
            had_imported, had_computed = imported(target), computed(target)
            gateway.admin("drain", source)
            text = read(tokens := gateway.tokens_once_on(target))
        assert gateway.count("moves", reason="drain", way="kv") == gateway.count("moves") == 1
        assert imported(target) - had_imported >= LENGTH + 10
        assert computed(target) - had_computed < 64
        servers.assert_no_block_is_held()
    assert text == ask(source, chat(PROMPT, tokens)).text


def test_a_slice(servers):
    url = servers.urls[0]
    expected = ask(url, chat(PROMPT, 16))
    with servers.gateway([url], stall="700ms") as gateway:
        # The first teach it how long a prefill takes, and a busy machine can spoil a lesson.
        for _ in range(6):
            ask(gateway.url, chat(PROMPT, 16))
            with endless(gateway.url, [said(8)]) as read:
                read(30)
                had_computed, had_found = computed(url), metric(url, "vllm:prefix_cache_hits_total")
                assert ask(gateway.url, chat(PROMPT, 16)) == expected
            if gateway.count("slices"):
                break
        assert gateway.count("slices")
    # Its salt is new, so only its own slices can be in the cache; and none was computed twice.
    assert metric(url, "vllm:prefix_cache_hits_total") > had_found
    assert LENGTH <= computed(url) - had_computed < LENGTH + 128


def test_a_pull(servers):
    (source, target), salt = servers.urls, uuid4().hex
    later = [*PROMPT, {"role": "assistant", "content": " the end"}, said(20, seed=1)]
    expected = ask(source, chat(later, 16))
    with servers.gateway() as gateway:
        # Until it has timed the target it takes it for a quick GPU, where a pull gains little.
        gateway.admin("drain", source)
        for _ in range(2):
            ask(gateway.url, chat(PROMPT, 8))
        gateway.admin("undrain", source)
        gateway.admin("drain", target)
        ask(gateway.url, chat(PROMPT, 8, salt))
        gateway.admin("undrain", target)
        gateway.admin("drain", source)
        had_imported, had_computed = imported(target), computed(target)
        assert ask(gateway.url, chat(later, 16, salt)) == expected
        assert gateway.count("pulls", outcome="pulled") == 1
        assert imported(target) - had_imported > 0.9 * LENGTH
        assert computed(target) - had_computed < 0.2 * LENGTH
        servers.assert_no_block_is_held()


# It is last, so that no test waits for its server to start again.
def test_a_failover(servers):
    with servers.gateway(policy="aggregated") as gateway:
        with endless(gateway.url, PROMPT) as read:
            read(10)
            dying = gateway.request()[0]
            survivor = servers.other(dying)
            had_computed = computed(survivor)
            servers.kill(dying)
            text = read(tokens := gateway.tokens_once_on(survivor))
        assert gateway.count("moves", reason="failover") == 1
        assert computed(survivor) - had_computed >= LENGTH + 10
    assert text == ask(survivor, chat(PROMPT, tokens)).text
