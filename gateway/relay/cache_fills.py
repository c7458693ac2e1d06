"""Slices and pulls: completions of one token that only fill a backend's prefix cache.

The request itself follows unchanged. So one that fails, or that is evicted, or whose ids are not
quite the prompt's, costs time but cannot change the answer.
"""

from array import array
from collections.abc import Sequence
from math import inf

import msgspec

from gateway.apis import COMPLETIONS
from gateway.backends.connectors.base import Connector
from gateway.backends.faults import MALFORMED, Fault, LegError, judge_error
from gateway.backends.legs import Asking, Json, Leg, Purpose
from gateway.http.client import is_unclear
from gateway.prompts.counting import tokenize_body
from gateway.relay.commands import EndPull, EndSlice
from gateway.relay.events import PullOrdered
from gateway.relay.hand_off import HandOff
from gateway.relay.request import RelayRequest


def prefill_slice(request: RelayRequest, end: int) -> Asking[EndSlice]:
    if end >= len(ids := (yield from _prompt_ids(request))):
        return EndSlice(None, declined=True)
    # Under EAGLE or MTP a block's hash covers the token after it, so that one is sent too.
    data = msgspec.json.encode(_completion(request, ids[: end + 1]))
    # The driver's clock watches it, as it would the request's own prefill.
    reply = yield Leg(Purpose.SLICE, COMPLETIONS.path, data, seconds=inf)
    if reply.fault:
        raise LegError(reply.fault)
    if is_unclear(reply.status):
        cause = judge_error(reply.status, msgspec.json.decode(reply.body))
        raise LegError(cause if isinstance(cause, Fault) else Fault.ERROR)
    if reply.status >= 400:
        return EndSlice(None, declined=True)  # The request itself will be told why.
    request.note_cached(cached := COMPLETIONS.form().counts(reply.json()["usage"])[2])
    return EndSlice(cached)


def pull(
    request: RelayRequest, order: PullOrdered, hand_off: HandOff, connector: Connector | None
) -> Asking[EndPull]:
    """A hand-off of its own, in which both legs have the very same ids."""
    body, ids = request.body, (yield from _prompt_ids(request)) if request.is_stitched else ()
    # With no ids the whole prompt is exported, of which the source should have the most.
    if not (connector and (ids if request.is_stitched else order.share >= 0.5)):
        return EndPull("declined")
    api = COMPLETIONS if ids else body.api
    if ids:
        # vLLM always computes a prompt's last token, so that one gets a block to itself.
        wanted = min(int(order.share * len(ids)), len(ids) - 1)
        ids = ids[: wanted // order.block_size * order.block_size + 1]
        fields = _completion(request, ids)
    else:
        fields = api.for_one_token(body) | api.asks_for_prompt_ids
    fields["ignore_eos"] = True
    export = hand_off.leg(Purpose.PULL_EXPORT, order.source, api, fields, connector)
    export.seconds = order.seconds[0]
    whole = (yield export).json()
    hand_off.export_ended(whole, hit_limit=bool(whole))
    try:
        prompt_tokens, _, cached = api.form().counts(whole["usage"])
        ids = ids or api.prompt_ids_in(whole)
        # KV that is imported under other ids would spoil the target's cache.
        is_usable = len(ids) == prompt_tokens
    except MALFORMED:
        is_usable = False
    if not (hand_off.lease and is_usable):
        return EndPull("export_failed")
    leg = hand_off.leg(Purpose.PULL_IMPORT, "", COMPLETIONS, _completion(request, ids), None)
    leg.seconds = order.seconds[1]
    reply = yield leg
    imported = bool(reply.json())
    if imported or reply.fault is Fault.TIMEOUT:
        hand_off.leave_to_importer()
    if not imported:
        return EndPull("import_failed")
    request.note_cached(cached)
    return EndPull("pulled")


def _prompt_ids(request: RelayRequest) -> Asking[Sequence[int]]:
    """Empty if the backend does not give them."""
    body = request.body
    if not request.prompt_ids:
        ids = None if body.is_chat else body.get("prompt")
        if not isinstance(ids, list):
            reply = yield Leg(Purpose.QUESTION, "/tokenize", tokenize_body(body))
            ids = reply.json().get("tokens")
        try:
            request.prompt_ids = array("i", ids or ())
        except MALFORMED:
            return ()
    return request.prompt_ids


def _completion(request: RelayRequest, ids: Sequence[int]) -> Json:
    """What prefills those ids, in the part of the cache that the request will read."""
    fields = request.body.fields
    scope = {name: fields[name] for name in ("model", "cache_salt") if name in fields}
    return scope | {"prompt": list(ids), "max_tokens": 1}
