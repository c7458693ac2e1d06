"""Checks that a new leg would go on rightly from the token ids so far.

Each leg of a chat has a new parser, which knows only the ids. So their text must be just what the
client has, or something was held back. And in a *trial*, a plain word that is forced after them
must come back unchanged, in the field that the answer is in.
"""

from functools import partial

from gateway.backends.forcing import Forced, detokenize, force
from gateway.prompts.seams import MAX_STOP_LENGTH
from gateway.relay.answer import Check, Json
from gateway.relay.commands import Ask
from gateway.relay.faults import Fault
from gateway.relay.request import Request
from gateway.relay.stitched.chunks import Chunks
from gateway.relay.stitched.legs import penalty_bias, tokens_left
from gateway.relay.stitched.progress import Progress

_HELD_BACK = "a parser was holding text back"
_PARSER_FORGETS = "the backends' parser would not go on rightly from here"
_TRIAL_SECONDS = 10.0
# Enough for the longest stop string that the gateway matches, at a byte to a token.
_STOP_IDS = 4 * MAX_STOP_LENGTH


def why_not_resumable(request: Request, chunks: Chunks) -> str | None:
    if not chunks.why_uncut and penalty_bias(request, chunks.progress) is None:
        chunks.why_uncut = "its frequency penalty has outgrown logit_bias"
    if not chunks.why_uncut and tokens_left(request, chunks.progress) == 0:
        return "it has no token left"
    return chunks.why_uncut


def check_move(request: Request, chunks: Chunks, backend: str) -> Check[str | None]:
    """The trial runs beside the stream, on its own backend, which has the ids cached."""
    progress, passed_in = chunks.progress, ""
    while True:
        while not _is_at_a_cut(chunks):
            yield None
        if why := why_not_resumable(request, chunks):
            return why
        # A pass holds for as long as the stream stays in that field.
        if not request.body.is_chat or passed_in == progress.kind:
            break
        passed_in = progress.kind
        forced = yield _trial(request, progress, backend, _TRIAL_SECONDS)
        if not _passes(request, forced, passed_in):
            return _PARSER_FORGETS if forced else "its cut could not be tried out"
    if request.body.is_chat or progress.in_doubt:
        text = yield _text_of(request, progress.ids_to_check(), backend, holds_leg=True)
        if text is None or not progress.confirm(text):
            return _HELD_BACK
    return None


def check_failover(request: Request, chunks: Chunks, backend: str) -> Check[Fault | str | None]:
    """Ends with the new backend's fault, or with the reason why the answer cannot go on."""
    progress = chunks.progress
    while request.body.is_chat or progress.in_doubt:
        text = yield _text_of(request, progress.ids_to_check(), backend)
        if text is None:
            return Fault.LOST
        if progress.confirm(text):
            break
        if chunks.shows_every_token or not progress.drop_last_id():
            return _HELD_BACK
    if not request.body.is_chat:
        return None
    # This trial is also the recompute, which the leg then finds cached.
    if (forced := (yield _trial(request, progress, backend, None))) is None:
        return Fault.LOST
    return None if _passes(request, forced, progress.kind) else _PARSER_FORGETS


def may_have_lost_blanks(chunks: Chunks, choice: Json) -> bool:
    """A new parser drops the blank lines before a tool call, if it has seen no other text."""
    progress, delta = chunks.progress, choice.get("delta") or {}
    return bool(
        delta.get("tool_calls")
        and not (chunks.why_uncut or chunks.is_in_held_call or delta.get("content"))
        and progress.pending
        and progress.kind == "content"
        and chunks.usage.before_leg == len(progress.output_ids) > 0
    )


def lost_blanks(request: Request, chunks: Chunks, backend: str) -> Check[str]:
    text: str = (yield _text_of(request, chunks.progress.pending, backend, holds_leg=True)) or ""
    return text.removesuffix(text.lstrip())


def drop_ids_after_stop(request: Request, chunks: Chunks, chunk: Json, backend: str) -> Check[None]:
    """vLLM merges events that wait to be read. It would have stopped at the very token."""
    choice, progress, stops = chunk["choices"][0], chunks.progress, request.rules.stops
    ids, before = choice["token_ids"], [*progress.output_ids[-_STOP_IDS:], *progress.pending]

    def stops_in(count: int) -> Check[int]:
        text = (yield _text_of(request, before + ids[:count], backend, holds_leg=True)) or ""
        return sum(map(text.count, stops))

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


def _is_at_a_cut(chunks: Chunks) -> bool:
    # A leg that has given no token yet may still be reading its lease.
    if chunks.finished or not chunks.usage.in_leg:
        return False
    # A held call is dropped and made again, but not twice from one place, lest it never end.
    drops_call = chunks.is_in_held_call and chunks.usage.before_leg < len(
        chunks.progress.output_ids
    )
    return bool(chunks.why_uncut or drops_call or not chunks.progress.pending)


def _text_of(request: Request, ids: list[int], backend: str, holds_leg: bool = False) -> Ask:
    return Ask(backend, partial(detokenize, model=request.model, ids=ids), holds_leg)


def _trial(request: Request, progress: Progress, backend: str, seconds: float | None) -> Ask:
    chat, ids, word = request.body.fields, progress.ids(), [request.word[0]]
    return Ask(backend, partial(force, chat=chat, ids=ids, tokens=word, timeout=seconds))


def _passes(request: Request, forced: Forced | None, kind: str) -> bool:
    return forced is not None and forced.texts == {kind: request.word[1]}
