"""Tells a response that vLLM has aborted from one that has ended. It calls both completed.

Asked for its token ids, it shows the last one, which after a real ending is one that ends answers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import httpx

from gateway.backends.forcing import detokenize
from gateway.http.client import try_post
from gateway.relay.answer import Check, Json
from gateway.relay.commands import Ask

ASKS_FOR_IDS = "enable_response_messages"
# With these, a response that is read later could not be judged, since its request is not kept.
OTHER_ENDINGS = ("stop", "stop_token_ids", "include_stop_str_in_output")
_IDS_FIELDS = ("input_messages", "output_messages")
_ANY_PROMPT = [11, 12, 13]
# The probe waits behind whatever the backend is prefilling.
_TIMEOUT = 60.0
# Enough for a stop string of as many bytes.
_IDS_TO_READ = 1024


def hide_ids(response: Json) -> None:
    """As they are when nobody has asked for them."""
    response.update({name: None for name in _IDS_FIELDS if name in response})


def doubtful_ids(response: Json, end_tokens: set[int]) -> list[int] | None:
    """Those of a completed response that is not known to have ended."""
    said = response.get("output_messages")
    if response.get("status") != "completed" or not isinstance(said, list):
        return None
    # On gpt-oss there are no ids, and an abort has a status of its own.
    ids: list[int] | None = said[-1].get("tokens") if said else []
    return None if ids and ids[-1] in end_tokens else ids


def has_ended(
    backend: str, response: Json, ids: list[int], end_tokens: set[int], given: Callable[[str], Any]
) -> Check[bool]:
    """`given` has the request's fields. `end_tokens` is the backend's own, and learns from this."""

    def text_of(tokens: list[int]) -> Ask:
        return Ask(backend, partial(detokenize, model=response["model"], ids=tokens), True)

    if not ids or ids[-1] in (given("stop_token_ids") or ()):
        return bool(ids)
    if stop := given("stop"):
        tail = (yield text_of(ids[-_IDS_TO_READ:])) or ""
        if any(each in tail for each in ([stop] if isinstance(stop, str) else stop)):
            return True
    # An end token is left out of the text. This spares a paused engine a call that it cannot run.
    if not given("include_stop_str_in_output"):
        last = ((yield text_of(ids[-1:])) or "").lstrip(" ")
        if last and response["output_messages"][-1]["message"].endswith(last):
            return False
    if (yield Ask(backend, partial(_ends_answers, response["model"], ids[-1]), True)):
        end_tokens.add(ids[-1])
    return ids[-1] in end_tokens


async def _ends_answers(model: str, token: int, client: httpx.AsyncClient) -> bool:
    body = {"model": model, "prompt": _ANY_PROMPT, "allowed_token_ids": [token], "max_tokens": 2}
    answer = await try_post(client, "/v1/completions", json=body, timeout=_TIMEOUT)
    return any(choice["finish_reason"] == "stop" for choice in answer.get("choices", ()))
