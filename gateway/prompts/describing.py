"""Describes a request to the scheduler. Live and simulated requests both come through here."""

from collections.abc import Sequence

from gateway.apis import COMPLETIONS
from gateway.apis.body import Body
from gateway.prompts.seams import SeamRules, Serving
from gateway.prompts.text import PromptText
from gateway.scheduling.spec import JobSpec
from gateway.scheduling.types import PrefixMark, Slo


def describe(
    body: Body,
    text: PromptText,
    rules: SeamRules,
    model: Serving,
    *,
    tokens: int,
    prefix: Sequence[PrefixMark],
    slo: Slo,
    tenant: str,
    session: str = "",
    bound: bool = False,
) -> JobSpec:
    # Slices and pulls are made of the prompt's ids, which vLLM's own /v1/messages never gives.
    has_ids = model.dialect.has_seams and not (rules.why_pinned or text.media_parts)
    limit = body.get("truncate_prompt_tokens")
    if type(limit) is int and limit < tokens:
        # What is left of it may start anywhere in the text. -1 stands for the model's context.
        has_ids = False
        if limit > 0:
            tokens, prefix = min(tokens, limit * max(text.prompts, 1)), ()
    return JobSpec(
        tokens,
        slo,
        prefix,
        model.name,
        tenant,
        session,
        sequences=_prompts(body, text) * body.choices,
        is_adapter=bool(model.card.get("parent")),
        bound=bound,
        # An embedding's answer is the end of its prefill, which can be timed.
        observed=not rules.in_one_piece or not body.api.generates,
        streamed=body.streamed or not body.api.generates,
        can_hand_off=not rules.why_pinned and body.token_limit != 1,
        keeps_first_token=rules.reuses_first_token and model.keeps_export_token,
        can_move=not rules.why_uncut,
        can_slice=has_ids and body.api.has_choices,
        can_pull=has_ids and (body.api.has_choices or bool(body.api.asks_for_prompt_ids)),
    )


def _prompts(body: Body, text: PromptText) -> int:
    embedded = body.get("prompt_embeds") if body.api is COMPLETIONS else None
    if not embedded:
        return text.prompts
    written = text.prompts if body.get("prompt") else 0
    return written + (len(embedded) if isinstance(embedded, list) else 1)
