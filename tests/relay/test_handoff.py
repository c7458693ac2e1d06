"""When a hand-off cannot be made, the request is still served, and the reason shows."""

import asyncio
import logging

import pytest

from gateway.lab.emulator.vocabulary import EOS
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize(
    ("count", "options", "reason", "logged"),
    [
        (2, {"connector": None}, "no_connector", "no NIXL or Mooncake connector"),
        (2, {"version": "0.32.0"}, "no_connector", "older than 0.35"),
        (1, {}, "single_backend", ""),
    ],
)
async def test_it_pins_and_says_why(stack, caplog, count, options, reason, logged):
    caplog.set_level(logging.INFO, "gateway")
    backends = await stack.fleet(count, options=options)
    assert await stack.ask(chat()) == await stack.ask(chat(), backends[0].url)
    assert stack.metric("placements_total", placement="pin", reason=reason) == 1
    assert logged in caplog.text
    assert logged in (
        (await stack.admin("GET", "/status")).json()["backends"][0]["pins_because"] or ""
    )


async def test_a_one_way_backend_is_never_asked_to_import(stack):
    first, second = await stack.backend(), await stack.backend()
    listed = [{"url": first.url, "role": "prefill"}, {"url": second.url, "transfer": "export"}]
    await stack.start_gateway(listed, policy="disaggregated")
    assert (await stack.ask(chat())).finish_reason
    assert second.core.transfers == 0 and stack.metric("placements_total", reason="no_link") == 1


async def test_an_answer_that_ends_at_its_first_token_frees_its_lease(stack):
    prefiller, decoder = await stack.fleet()
    seen = await stack.ask(streamed(chat(allowed_token_ids=[EOS])))
    assert (seen.finish_reason, seen.usage[1], decoder.legs) == ("stop", 1, [])
    await eventually(lambda: stack.metric("leases_freed_total", outcome="freed") == 1)
    await eventually(lambda: len(prefiller.core.leases) == 0)
    assert not prefiller.core.leases.expired


async def test_a_first_token_inside_a_character_takes_the_classic_hand_off(stack):
    prefiller, decoder = await stack.fleet()
    for number in range(500):
        body = {"prompt": f"secret {number}", "max_tokens": 1}
        if not (await stack.ask(body, prefiller.url)).text:
            break
    body = streamed(body | {"max_tokens": 8})
    seen = await stack.ask(body)
    assert seen == await stack.ask(body, prefiller.url) and not seen.text[0].isascii()
    assert decoder.legs[0]["prompt"] == body["prompt"] and decoder.core.transfers == 1
    # The decoder must draw the token that was dropped, or such tokens would become rarer.
    assert decoder.legs[0]["seed"] == prefiller.legs[0]["seed"]


@pytest.mark.failure_case(name="a lease is used late")
async def test_a_lease_that_expires_on_the_way_is_not_used(stack):
    prefiller, decoder = await stack.fleet(options={"lease_seconds": 0.05})

    async def backed_up(body, reply):
        await eventually(lambda: prefiller.core.leases.expired)
        return "emulate"

    decoder.script = backed_up
    body = streamed(chat())
    assert await stack.ask(body) == await stack.ask(body, prefiller.url)
    assert stack.metric("handoffs_total", outcome="failed") == 1


async def test_a_failing_pair_goes_over_to_pinning_and_is_tried_again(stack):
    prefiller, decoder = await stack.fleet(timeouts={"probe_interval": "5s"})

    async def cannot_import(body, reply):
        if "remote_host" not in body.get("kv_transfer_params", {}):
            return "emulate"
        await reply.write(b'{"error": {"code": 500}}', 500, "application/json", last=True)

    decoder.script = cannot_import
    body = streamed(chat(max_tokens=4))
    expected = await stack.ask(body, prefiller.url)
    for _ in range(4):
        assert await stack.ask(body) == expected
    assert stack.metric("handoffs_total", outcome="failed") == 2
    assert stack.metric("link_broken", source=prefiller.name, target=decoder.name) == 1
    assert (await stack.admin("GET", "/status")).json()["broken_links"]
    decoder.script = None
    await asyncio.sleep(50)
    assert not stack.metric("link_broken")
    assert await stack.ask(body) == expected
    assert stack.metric("handoffs_total", outcome="transferred") == 1


async def test_with_nowhere_to_go_it_decodes_in_place(stack):
    prefiller, decoder = await stack.fleet()

    async def drain_the_decoder_meanwhile(body, reply):
        await stack.admin("POST", f"/backends/{decoder.name}/drain")
        return "emulate"

    prefiller.script = drain_the_decoder_meanwhile
    assert await stack.ask(streamed(chat())) == await stack.ask(streamed(chat()), prefiller.url)
    assert stack.metric("handoffs_total", outcome="in_place") == 1 and not decoder.legs


@pytest.mark.failure_case(name="load is booked late")
async def test_simultaneous_long_prompts_spread_over_idle_backends(stack):
    backends = await stack.fleet(4, "taichi")
    bodies = [{"prompt": [300 + n] * 8000, "max_tokens": 1} for n in range(8)]
    await asyncio.gather(*map(stack.ask, bodies))
    assert all(backend.legs for backend in backends)
