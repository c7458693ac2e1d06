"""Whether the client may have an export leg's one token."""

from gateway.apis.form import CHAT_TEXT
from gateway.backends.connectors.base import Lease
from gateway.backends.legs import Json
from gateway.relay.request import RelayRequest
from gateway.relay.resume.from_ids import FromIds


def may_reuse_token(request: RelayRequest, tokens_before: int) -> bool:
    rules = request.rules
    return rules.reuses_export_token if tokens_before else rules.reuses_first_token


def usable_chunks(
    chunks: list[Json],
    request: RelayRequest,
    resume: FromIds,
    kind: str,
    lease: Lease | None,
    wanted: bool,
) -> list[Json]:
    """All of them, or none: then the next leg draws that token again (the classic hand-off)."""
    if not _may_reuse(request, resume, lease):
        return []
    last = chunks[-1]["choices"][0]
    if last["finish_reason"] != "length" or resume.tokens_left() == 1:
        return chunks
    last["finish_reason"] = None
    return chunks if wanted and _is_plain(chunks, request, resume, kind) else []


def _may_reuse(request: RelayRequest, resume: FromIds, lease: Lease | None) -> bool:
    if not may_reuse_token(request, resume.kept_tokens) or resume.prompt_ids is None:
        return False
    prompt, limit = resume.prompt_tokens, request.body.token_limit or request.body.get("min_tokens")
    # A limit that does not fit the context earns a 400, which must come before any token.
    if limit is not None and request.max_model_len and prompt + limit > request.max_model_len:
        return False
    return lease is None or lease.covers(prompt + resume.kept_tokens)


def _is_plain(chunks: list[Json], request: RelayRequest, resume: FromIds, kind_before: str) -> bool:
    choices = [chunk["choices"][0] for chunk in chunks]
    ids = [i for choice in choices for i in choice.get("token_ids") or ()]
    deltas = [choice.get("delta") or choice for choice in choices]
    texts = [(kind, d[kind]) for d in deltas for kind in ("text", *CHAT_TEXT) if d.get(kind)]
    if len(ids) != 1 or not texts or texts[-1][1].endswith("\ufffd"):
        return False
    # At a leg's end a parser lets out, or drops, a blank or what might have become a tag.
    kind, text = texts[-1]
    same_field = kind.startswith("reasoning") == (kind_before == "reasoning")
    if request.body.is_chat and not (same_field and text.lstrip(" ").isalnum()):
        return False
    return resume.penalty_bias(ids) is not None
