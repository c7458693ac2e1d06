"""Asks vLLM what it would make of some token ids: as plain text, and through its parsers."""

from dataclasses import dataclass, field

import msgspec

from gateway.backends.faults import FAILED_FINISHES, MALFORMED
from gateway.backends.legs import Asking, Json, Leg, Purpose, ask
from gateway.http.client import is_unclear
from gateway.http.sse import DONE, SseParser

Ids = list[int] | msgspec.Raw

# These could keep the token from coming, or end the answer before it.
_IN_THE_WAY = frozenset(
    """
    max_completion_tokens min_tokens stop stop_token_ids logit_bias logprobs top_logprobs
    logprob_token_ids thinking_token_budget truncate_prompt_tokens request_id
    """.split()
)


@dataclass(slots=True)
class Forced:
    """Empty if the server refused the request as wrong."""

    prompt_ids: list[int] | None = None
    # By the delta's field: content, or reasoning.
    texts: dict[str, str] = field(default_factory=dict)
    counts_reasoning: bool = False
    fingerprint: object = None


def detokenize(model: str, ids: list[int]) -> Asking[str | None]:
    text = (yield from ask("/detokenize", {"model": model, "tokens": ids})).get("prompt")
    return text if isinstance(text, str) else None


def force(chat: Json, ids: Ids, tokens: list[int], seconds: float) -> Asking[Forced | None]:
    """Has a chat go on from `ids` with `tokens`, which are all the same. `None` if it failed."""
    body = _forcing_body(chat, ids, tokens)
    reply = yield Leg(Purpose.TRIAL, "/v1/chat/completions", body, seconds=seconds)
    if reply.status >= 400 and not is_unclear(reply.status):
        return Forced()
    try:
        return _read_forced(reply.body)
    except MALFORMED:
        return None


def _forcing_body(chat: Json, ids: Ids, tokens: list[int]) -> bytes:
    body = {name: value for name, value in chat.items() if name not in _IN_THE_WAY}
    body |= {"allowed_token_ids": tokens[:1], "max_tokens": len(tokens), "return_token_ids": True}
    # Streamed, because vLLM parses a whole answer in another way.
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    return msgspec.json.encode(body | {"kv_transfer_params": {"prompt_token_ids": ids}})


def _read_forced(stream: bytes) -> Forced | None:
    forced, finish, events = Forced(), None, SseParser(len(stream)).feed(stream)
    for chunk in [msgspec.json.decode(event) for event in events if event != DONE]:
        forced.prompt_ids = chunk.get("prompt_token_ids") or forced.prompt_ids
        forced.fingerprint = chunk.get("system_fingerprint") or forced.fingerprint
        forced.counts_reasoning |= bool((chunk.get("usage") or {}).get("completion_tokens_details"))
        for choice in chunk.get("choices") or ():
            delta, finish = choice.get("delta") or {}, choice.get("finish_reason")
            reasoning = delta.get("reasoning") or delta.get("reasoning_content")
            for kind, text in (("reasoning", reasoning), ("content", delta.get("content"))):
                if text:
                    forced.texts[kind] = forced.texts.get(kind, "") + text
    return None if finish in (None, *FAILED_FINISHES) else forced
