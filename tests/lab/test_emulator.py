"""The emulator goes wrong where real vLLM does, and says so."""

import json

import pytest

from gateway.backends.connectors.nixl import Nixl
from gateway.lab.emulator import vocabulary

EXPORT = Nixl().export_params("")
PROMPT = list(range(300, 340))


@pytest.fixture
async def pair(stack):
    prefiller, decoder = await stack.backend(), await stack.backend()

    async def complete(backend, prompt=PROMPT, **fields):
        return await stack.post({"prompt": prompt, "max_tokens": 12} | fields, backend.url)

    lease = (await complete(prefiller, max_tokens=1, kv_transfer_params=EXPORT)).json()
    yield prefiller, decoder, complete, lease["kv_transfer_params"]
    for backend in (prefiller, decoder):
        backend.core.violations.clear()
        backend.core.leases.free(lease["kv_transfer_params"]["remote_request_id"])


def text(response):
    return response.json()["choices"][0]["text"]


async def test_a_lease_is_good_once(pair):
    prefiller, decoder, complete, lease = pair
    expected = text(await complete(prefiller))
    assert prefiller.core.engine.cache.used
    assert text(await complete(decoder, kv_transfer_params=lease)) == expected
    assert not prefiller.core.engine.cache.used and not decoder.core.violations
    assert text(await complete(decoder, kv_transfer_params=lease)) != expected
    assert decoder.core.violations == {"used_twice": 1}


async def test_a_lease_is_tied_to_its_tokens(pair):
    _, decoder, complete, lease = pair
    other = PROMPT[::-1]
    assert text(await complete(decoder, other, kv_transfer_params=lease)) != text(
        await complete(decoder, other)
    )
    assert decoder.core.violations == {"other_tokens": 1}


async def test_a_lease_is_not_for_its_own_maker(pair):
    prefiller, _, complete, lease = pair
    await complete(prefiller, kv_transfer_params=lease)
    assert prefiller.core.violations == {"own_lease": 1}


async def test_a_dead_prefiller_is_a_500(pair):
    prefiller, decoder, complete, lease = pair
    await prefiller.kill()
    assert (await complete(decoder, kv_transfer_params=lease)).status_code == 500


async def test_incomplete_parameters_kill_the_engine(stack, pair):
    _, decoder, complete, _ = pair
    assert (
        await complete(decoder, kv_transfer_params={"do_remote_prefill": True})
    ).status_code == 500
    assert (await stack.http.get(f"{decoder.url}/health")).status_code == 503


async def test_ids_that_end_inside_a_character_leak_the_prompt(pair):
    _, decoder, complete, _ = pair
    assert text(await complete(decoder, vocabulary.encode("Secret: 🦙")[:-1])).startswith(
        "Secret: 🦙"
    )
    assert decoder.core.violations


async def test_an_answer_is_cached_while_it_still_runs(stack):
    backend = await stack.backend()
    body = {"prompt": PROMPT, "max_tokens": 4000, "ignore_eos": True, "return_token_ids": True}
    url, ids = f"{backend.url}/v1/completions", list(PROMPT)
    async with stack.http.stream("POST", url, json=body | {"stream": True}) as running:
        lines = running.aiter_lines()
        while len(ids) < 165:
            if line := (await anext(lines)).removeprefix("data: "):
                ids += json.loads(line)["choices"][0]["token_ids"]
        usage = (await stack.post({"prompt": ids[:165], "max_tokens": 1}, backend.url)).json()[
            "usage"
        ]
        assert backend.core.calls
    assert usage["prompt_tokens_details"]["cached_tokens"] == 160
