"""Tells a response that vLLM has aborted from one that has ended. It calls both completed.

Asked for its token ids, it shows the last one, which after a real ending is one that ends answers.
"""

from collections.abc import Callable
from typing import Any

from gateway.backends.forcing import detokenize
from gateway.backends.legs import Asking, Json, ask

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


def check(response: Json, end_tokens: set[int], given: Callable[[str], Any]) -> Asking[bool] | None:
    """`None` if it is not in doubt. `given` has the request's fields. `end_tokens` may grow."""
    said = response.get("output_messages")
    if response.get("status") != "completed" or not isinstance(said, list):
        return None
    # On gpt-oss there are no ids, and an abort has a status of its own.
    ids = said[-1].get("tokens") if said else []
    if ids is None or (ids and ids[-1] in end_tokens):
        return None
    return _has_ended(response["model"], said[-1] if ids else {}, end_tokens, given)


def _has_ended(
    model: str, said: Json, end_tokens: set[int], given: Callable[[str], Any]
) -> Asking[bool]:
    if not (ids := said.get("tokens")) or ids[-1] in (given("stop_token_ids") or ()):
        return bool(ids)
    if stop := given("stop"):
        tail = (yield from detokenize(model, ids[-_IDS_TO_READ:])) or ""
        if any(each in tail for each in ([stop] if isinstance(stop, str) else stop)):
            return True
    # An end token is left out of the text. This spares a paused engine a call that it cannot run.
    if not given("include_stop_str_in_output"):
        last = ((yield from detokenize(model, ids[-1:])) or "").lstrip(" ")
        if last and said["message"].endswith(last):
            return False
    probe = {"model": model, "prompt": _ANY_PROMPT, "allowed_token_ids": ids[-1:], "max_tokens": 2}
    answer = yield from ask("/v1/completions", probe, _TIMEOUT)
    if any(choice["finish_reason"] == "stop" for choice in answer.get("choices", ())):
        end_tokens.add(ids[-1])
    return ids[-1] in end_tokens
