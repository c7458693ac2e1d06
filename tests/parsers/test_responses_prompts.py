"""A response and our chat for it give vLLM's template and engine the very same input."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from gateway.apis import RESPONSES
from gateway.apis.body import Body
from gateway.apis.responses.habits import Feature, Habits
from gateway.apis.responses.to_chat import as_chat
from gateway.apis.translating import Untranslatable
from tests.parsers.generated_responses import Bodies

COUNT = 6000


def habits_of(version):
    """What the gateway's samples find on that version."""
    is_newer = not version.startswith("0.35")
    lacks = {Feature.CUSTOM_TOOLS} if is_newer else {Feature.GRAMMARS, Feature.AGENT_MESSAGES}
    return Habits(frozenset(Feature) - lacks - {Feature.LOADED_TOOLS}, reads_min_tokens=is_newer)


@pytest.mark.timeout(900)
def test_generated_bodies():
    command = [os.environ["TAICHI_TEST_VLLM_PYTHON"], Path(__file__).with_name("converters.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as vllm:
        version = next(line for line in vllm.stdout if line.startswith("version ")).split()[1]
        bodies, habits, pairs = Bodies(Random(1)), habits_of(version), []
        for body in (bodies.body() for _ in range(COUNT)):
            with suppress(Untranslatable):
                chat, _ = as_chat(Body(RESPONSES, json.dumps(body).encode()), habits)
                pairs.append((body, json.loads(chat.encoded())))
        results, _ = vllm.communicate("".join(f"{json.dumps(pair)}\n" for pair in pairs))
    same = 0
    for (body, _), line in zip(pairs, results.splitlines(), strict=True):
        theirs, ours = json.loads(line)
        # To serve what vLLM's route would have refused for its form changes nobody's answer.
        if "refused" not in theirs:
            assert ours == theirs, body
            same += 1
    print(f"vLLM {version}: of {COUNT}, {len(pairs)} were translated; it takes {same}, all equal")
    assert same > COUNT / 2 and same > 0.9 * len(pairs)
