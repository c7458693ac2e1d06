"""Mends the few chunks that differ from a direct call's, by asking for the text of their ids."""

from gateway.backends.forcing import detokenize
from gateway.backends.legs import Asking, Json
from gateway.prompts.seams import MAX_STOP_LENGTH
from gateway.relay.commit_point import CommitPoint
from gateway.relay.request import RelayRequest
from gateway.relay.stitched.chunks import Chunks

# Enough for the longest stop string that the gateway matches, at a byte to a token.
_STOP_IDS = 4 * MAX_STOP_LENGTH


def needed(request: RelayRequest, chunks: Chunks, chunk: Json) -> Asking[None] | None:
    commit, choice = chunks.commit, chunk["choices"][0]
    delta = choice.get("delta") or {}
    if chunks.stops_early(choice):
        return _drop_ids_after_stop(request, commit, chunk)
    if chunks.resume.why_not:
        return None
    if delta.get("tool_calls") and not (commit.holds_the_rest or delta.get("content")):
        begins_leg = commit.kind == "content" and commit.ids_before_leg == len(commit.ids) > 0
        if begins_leg and commit.held_ids:
            return _restore_blanks_before_call(request, chunks)
    return None


def _restore_blanks_before_call(request: RelayRequest, chunks: Chunks) -> Asking[None]:
    """A new parser drops the blank lines before a tool call, if it has seen no other text."""
    text = (yield from detokenize(request.model, chunks.commit.held_ids)) or ""
    if blanks := text.removesuffix(text.lstrip()):
        choice = {"index": 0, "delta": {"content": blanks}, "logprobs": None, "finish_reason": None}
        chunks.commit.held.append((chunks.envelope | {"choices": [choice]}, b""))


def _drop_ids_after_stop(request: RelayRequest, commit: CommitPoint, chunk: Json) -> Asking[None]:
    """vLLM merges events that wait to be read. It would have stopped at the very token."""
    choice = chunk["choices"][0]
    ids, before = choice["token_ids"], commit.last_ids(_STOP_IDS)

    def stops_in(count: int) -> Asking[int]:
        text = (yield from detokenize(request.model, before + ids[:count])) or ""
        return sum(map(text.count, request.rules.stops))

    # A stop before `min_tokens` has not counted.
    passed = yield from stops_in(0)
    for count in range(1, len(ids)):
        if (yield from stops_in(count)) > passed:
            break
    else:
        return
    if usage := chunk.get("usage"):
        usage["completion_tokens"] -= len(ids) - count
    for values in [*(choice.get("logprobs") or {}).values(), ids]:
        del (values or [])[count:]
