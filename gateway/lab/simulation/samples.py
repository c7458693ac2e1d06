"""Stands in for a simulated request's text, so that the gateway's own rules can describe it."""

from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

import msgspec

from gateway.apis import CHAT
from gateway.apis.body import Body
from gateway.backends.continuation import Continuation, Defaults
from gateway.backends.dialects.base import Dialect
from gateway.backends.dialects.vllm import Vllm
from gateway.lab.workloads.base import Request
from gateway.prompts.describing import describe
from gateway.prompts.prefixes import marks_of_segments
from gateway.prompts.seams import SeamRules, rules_for
from gateway.prompts.text import PromptText, prompt_text
from gateway.scheduling.spec import JobSpec
from gateway.scheduling.types import AUTO, Slo


@dataclass
class _PlainModel:
    """On vLLM, with no reasoning parser and no sampling defaults of its own."""

    name: str = ""
    card: dict[str, Any] = field(default_factory=dict)
    dialect: Dialect = field(default_factory=Vllm)
    cuts: bool = True
    continuations: frozenset[Continuation] = frozenset({Continuation(Defaults())})
    speculative: bool = False
    keeps_export_token: bool = True


_MODEL = _PlainModel()


def spec_of(request: Request, session: str) -> JobSpec:
    kind = request.streamed, bool(request.tool_call_tokens), request.has_media, request.has_schema
    return describe(
        *_sample(*kind),
        _MODEL,
        tokens=request.prompt,
        prefix=marks_of_segments(request.segments),
        slo=_as_told(request.slo) if request.slo.is_auto else request.slo,
        tenant=request.tenant,
        session=session,
    )


@lru_cache(maxsize=128)
def _as_told(slo: Slo) -> Slo:
    told = slo.with_times("auto" if slo.auto_ttft else None, "auto" if slo.auto_tpot else None)
    return replace(told, name=AUTO.name, ttft_per_1k=0.0 if slo.auto_ttft else slo.ttft_per_1k)


@cache
def _sample(
    streamed: bool, tools: bool, media: bool, schema: bool
) -> tuple[Body, PromptText, SeamRules]:
    content = [{"type": "image_url", "image_url": {"url": ""}}] if media else "Hello"
    fields = {"messages": [{"role": "user", "content": content}], "stream": streamed}
    if tools:
        fields["tools"] = [{"type": "function", "function": {"name": "look"}}]
    if schema:
        fields["response_format"] = {"type": "json_object"}
    body = Body(CHAT, msgspec.json.encode(fields))
    text = prompt_text(body)
    return body, text, rules_for(body, text, _MODEL)
