"""Asks vLLM what it would make of some token ids, and makes it generate given ones."""

from dataclasses import dataclass, field

import msgspec

from gateway.backends.faults import FAILED_FINISHES, MALFORMED, judge_error
from gateway.backends.legs import Asking, Json, Leg, Purpose, ask
from gateway.errors import Refusal
from gateway.http.client import is_unclear
from gateway.http.sse import DONE, SseParser

Ids = list[int] | msgspec.Raw

# The time to compile a grammar of them grows with their square: 0.2 s for 3,000, and 6 for 16,000.
MOST_FORCED = 16_000

_CHAT = "/v1/chat/completions"
# These could keep the token from coming, or end the answer before it.
_IN_THE_WAY = frozenset(
    """
    max_completion_tokens min_tokens stop stop_token_ids logit_bias logprobs top_logprobs
    logprob_token_ids thinking_token_budget request_id allowed_token_ids bad_words
    """.split()
)


@dataclass(slots=True)
class Forced:
    """Empty if the server refused the request as wrong."""

    prompt_ids: list[int] | None = None
    ids: list[int] = field(default_factory=list)
    # By the delta's field: content, or reasoning.
    texts: dict[str, str] = field(default_factory=dict)
    counts_reasoning: bool = False
    fingerprint: object = None


def detokenize(model: str, ids: list[int]) -> Asking[str | None]:
    text = (yield from ask("/detokenize", {"model": model, "tokens": ids})).get("prompt")
    return text if isinstance(text, str) else None


def force(chat: Json, ids: Ids, tokens: list[int], seconds: float) -> Asking[Forced | None]:
    """Has a chat go on from `ids` with `tokens`, which are all the same. `None` if it failed."""
    steering = {"allowed_token_ids": tokens[:1], "max_tokens": len(tokens)}
    return _trial(_CHAT, chat, ids, steering, seconds)


def force_past_grammar(chat: Json, ids: Ids, token: int, seconds: float) -> Asking[Forced | None]:
    """As `force`, but the token comes only if the chat's grammar has not begun to apply.

    A grammar that surely forbids it takes that one's place. With `allowed_token_ids` beside it,
    vLLM would be left no token at all.
    """
    steering: Json = {"response_format": None, "structured_outputs": {"choice": ["0"]}}
    steering |= {"tool_choice": "none", "logit_bias": {token: 100}, "temperature": 0}
    return _trial(_CHAT, chat, ids, steering | {"max_tokens": 1}, seconds)


def forcing(ids: list[int]) -> Json:
    """The fields with which an answer begins with these tokens, and is then free."""
    # `any_text` would forbid the rest of a character that the ids end inside.
    parts = [*({"type": "token", "token": token} for token in ids), {"type": "any_tokens"}]
    tag = {"type": "structural_tag", "format": {"type": "sequence", "elements": parts}}
    return {"structured_outputs": {"structural_tag": msgspec.json.encode(tag).decode()}}


def obeys_forcing(
    path: str, request: Json, ids: Ids | None, token: int, seconds: float
) -> Asking[bool | None]:
    """vLLM does not while reasoning is open, or where it makes a grammar of its own for the tools.

    The bias keeps the token from coming unless it is the only one allowed.
    """
    steering = forcing([token]) | {"logit_bias": {token: -100}, "max_tokens": 1}
    forced = yield from _trial(path, request, ids, steering, seconds)
    return None if forced is None else forced.ids == [token]


def _trial(
    path: str, request: Json, ids: Ids | None, steering: Json, seconds: float
) -> Asking[Forced | None]:
    body = {name: value for name, value in request.items() if name not in _IN_THE_WAY} | steering
    # Streamed, because vLLM parses a whole answer in another way.
    body |= {"return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}}
    if ids is not None:
        body.pop("truncate_prompt_tokens", None)
        body["kv_transfer_params"] = {"prompt_token_ids": ids}
    reply = yield Leg(Purpose.TRIAL, path, msgspec.json.encode(body), seconds=seconds)
    if reply.status >= 400 and not is_unclear(reply.status):
        return Forced()
    try:
        return _read_forced(reply.body)
    except MALFORMED:
        return None


def _read_forced(stream: bytes) -> Forced | None:
    forced, finish, events = Forced(), None, SseParser(len(stream)).feed(stream)
    for chunk in [msgspec.json.decode(event) for event in events if event != DONE]:
        if chunk.get("error") and isinstance(judge_error(None, chunk), Refusal):
            return Forced()  # Some refusals come only after the stream's head.
        forced.prompt_ids = chunk.get("prompt_token_ids") or forced.prompt_ids
        forced.fingerprint = chunk.get("system_fingerprint") or forced.fingerprint
        forced.counts_reasoning |= bool((chunk.get("usage") or {}).get("completion_tokens_details"))
        for choice in chunk.get("choices") or ():
            delta, finish = choice.get("delta") or {}, choice.get("finish_reason")
            forced.ids += choice.get("token_ids") or ()
            reasoning = delta.get("reasoning") or delta.get("reasoning_content")
            for kind, text in (("reasoning", reasoning), ("content", delta.get("content"))):
                if text:
                    forced.texts[kind] = forced.texts.get(kind, "") + text
    return None if finish in (None, *FAILED_FINISHES) else forced
