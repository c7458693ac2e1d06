"""Plays events to a life cycle, and reads its commands back as words."""

import json

from gateway.apis import COMPLETIONS
from gateway.apis.body import Body
from gateway.apis.form import Form
from gateway.backends.connectors.nixl import Nixl
from gateway.backends.continuation import Continuation, Defaults
from gateway.backends.dialects.base import Facts
from gateway.backends.dialects.vllm import Vllm
from gateway.backends.legs import Leg, Reply
from gateway.prompts.seams import seam_rules
from gateway.prompts.text import prompt_text
from gateway.relay import commands
from gateway.relay.events import ChunkCame, Replied
from gateway.relay.lifecycle import Lifecycle
from gateway.relay.request import RelayRequest
from gateway.relay.stitched.answer import StitchedAnswer

LEASE = dict.fromkeys(("remote_block_ids", "remote_engine_id", "remote_host", "remote_port"), 1)


def token(number, text, finish=None, prompt=None, lease=False):
    """A leg's first chunk repeats its `prompt`, as vLLM's does."""
    choice = {"text": text, "token_ids": [number], "finish_reason": finish}
    chunk = {"choices": [choice | {"prompt_token_ids": prompt}]}
    return ChunkCame(chunk | ({"kv_transfer_params": LEASE} if lease else {}), b"")


def reply(lease=False, **fields):
    fields |= {"kv_transfer_params": LEASE} if lease else {}
    return Replied(Reply(200, json.dumps(fields).encode()))


def facts_of(backend):
    return Facts(Vllm(), connector=Nixl())


def transcript(**fields):
    """For a streamed completion. It gives a function from an event to the commands that follow."""
    body = Body(COMPLETIONS, json.dumps({"stream": True, **fields}).encode())
    rules = seam_rules(body, prompt_text(body), Continuation(Defaults()), None, False)
    request = RelayRequest(body, rules, "r", "m", 100, 7, Vllm())
    life = Lifecycle(StitchedAnswer(request, Form(), facts_of), facts_of, request)
    return lambda event: "; ".join(filter(None, map(_in_words, life.handle(event))))


def _in_words(command):
    match command:
        case Leg(purpose, _, data, backend):
            body = json.loads(data)
            lease = " with the lease" if "remote_host" in body.get("kv_transfer_params", ()) else ""
            return f"{purpose} on {backend}{lease}: {body['max_tokens']} after {body['prompt']}"
        case commands.Send(b"data: [DONE]\n\n"):
            return "send DONE"
        case commands.Send(events):
            return f"send {json.loads(events[6:])['choices'][0]['text']}"
        case commands.CountPrompt() | commands.CountTokens() | commands.NoteLease():
            return None
        case commands.EndPull(outcome):
            return outcome
    return type(command).__name__
