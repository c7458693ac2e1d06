"""The one place that decides whether a request may be handed off or cut.

A seam starts a new request on another backend, from the token ids so far. Whatever vLLM keeps
outside those ids is either carried over exactly (see `relay.resume`), or is a reason to stay.
"""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol

from gateway.apis.body import Body
from gateway.backends.continuation import Continuation, Defaults
from gateway.backends.dialects.base import Dialect
from gateway.prompts.text import PromptText

MAX_STOPS, MAX_STOP_LENGTH = 64, 256

# vLLM ignores ids sent with these, or leaks leases: the request is pinned.
_PINS = (
    *("echo", "use_beam_search", "prompt_embeds", "return_prompt_text", "suffix", "mm_payload"),
    *("return_token_offsets", "return_weight_versions", "routed_experts_prompt_start"),
)
# These have state that would start again on a new leg: only the classic hand-off is exact.
_STATEFUL = ("bad_words", "repetition_detection", "vllm_xargs", "functions", "logits_processors")
_CARRIED = frozenset(
    """
    model messages prompt stream stream_options stream_interval n best_of max_tokens
    max_completion_tokens min_tokens thinking_token_budget temperature top_p top_k min_p seed
    repetition_penalty frequency_penalty presence_penalty length_penalty logit_bias logprobs
    top_logprobs logprob_token_ids prompt_logprobs stop stop_token_ids include_stop_str_in_output
    ignore_eos allowed_token_ids skip_special_tokens spaces_between_special_tokens
    truncate_prompt_tokens truncation_side tools tool_choice parallel_tool_calls response_format
    reasoning_effort include_reasoning add_generation_prompt continue_final_message
    add_special_tokens documents chat_template chat_template_kwargs media_io_kwargs
    mm_processor_kwargs return_token_ids return_tokens_as_token_ids cache_salt request_id session_id
    user store metadata service_tier safety_identifier prompt_cache_key prompt_cache_retention
    verbosity modalities structured_outputs
    """.split()
).union(_PINS, _STATEFUL)
# What means the same when a prompt and its answer so far are sent as one completion.
REPLAYED = frozenset(
    """
    model messages prompt stream stream_options max_tokens max_completion_tokens temperature top_p
    top_k min_p seed stop ignore_eos logit_bias cache_salt cache_prompt chat_template_kwargs user
    service_tier
    """.split()
)
# Most requests have no others. None of these is a reason to stay, but for an odd token limit.
_COMMON = frozenset(
    """
    model messages prompt stream stream_options max_tokens max_completion_tokens temperature top_p
    top_k min_p seed ignore_eos cache_salt chat_template_kwargs user
    """.split()
)
TURNED_OFF = "the model's cuts setting is false"
UNTOLD_DEFAULTS = "the backends do not tell their sampling defaults"
_ODD_VALUES = "values that only the backend can judge"
_MEDIA = "multimodal input"
_SAMPLING_WORDS = re.compile(
    "sampl|penalt|guid|gramm|regex|schema|logit|stop|decod|repet|constrain|watermark|think|budget"
)


class Serving(Protocol):
    """What the rules need to know of a model and its backends."""

    name: str
    card: dict[str, Any]
    dialect: Dialect
    cuts: bool
    continuations: frozenset[Continuation]
    speculative: bool
    keeps_export_token: bool


@dataclass(frozen=True, slots=True)
class SeamRules:
    # Why it may not even take the classic hand-off, and why it may not be cut; or `None`.
    why_pinned: str | None
    why_uncut: str | None
    has_tools: bool
    # Stop strings that the gateway matches itself, because vLLM would miss one across a seam.
    stops: tuple[str, ...]
    # Its answer cannot be rebuilt exactly from a stream, so it is asked for in one piece.
    in_one_piece: bool
    # What applies once the server's defaults are counted in. No limit is the rest of the context.
    token_limit: int | None = None
    frequency_penalty: float = 0.0
    # An export's token may go to the client: in mid-answer, and as the answer's first.
    reuses_export_token: bool = False
    reuses_first_token: bool = False
    # The field that gives it a grammar, which has no state yet while the model is reasoning.
    grammar: str | None = None
    # Why it cannot be made again up to what its client has. One that may be replayed gets a seed.
    why_not_redone: str | None = "its answer is forwarded"
    may_be_replayed: bool = False
    # It is one choice, whose text and ids are kept as they come.
    has_transcript: bool = False


def rules_for(body: Body, text: PromptText, model: Serving) -> SeamRules:
    turned_off = None if model.cuts else TURNED_OFF
    if not (model.dialect.has_seams and body.api.has_choices):
        return forwarding_rules(body, text, model.dialect, turned_off)
    server, why_not = common_continuation(model.continuations)
    return seam_rules(body, text, server, turned_off or why_not, model.speculative)


def seam_rules(
    body: Body, text: PromptText, server: Continuation, why_not: str | None, speculative: bool
) -> SeamRules:
    """The last three describe the model's backends. With `why_not`, none of its answers is cut."""
    why_pinned = _why_pinned(body, text)
    rules = _cutting_rules(body, text, server, why_pinned or why_not, speculative)
    why_unkept = why_pinned or rules.why_pinned
    why_not_redone = why_unkept or (TURNED_OFF if why_not == TURNED_OFF else None)
    if not why_unkept and text.media_parts and not _has_only_inline_images(body, text):
        # Fetched a second time it could be other media, whose hash would then name our KV.
        why_pinned = _MEDIA
    # Under a reasoning parser a cut can fail its check, and no tokens can be forced from the start.
    may_need_redo = rules.why_uncut or rules.has_tools or (body.is_chat and server.parses_reasoning)
    return replace(
        rules,
        why_pinned=why_pinned or rules.why_pinned,
        why_not_redone=why_not_redone,
        may_be_replayed=bool(
            may_need_redo and body.streamed and server.takes_seed and not why_not_redone
        ),
        has_transcript=not (why_unkept or rules.in_one_piece),
    )


def _cutting_rules(
    body: Body, text: PromptText, server: Continuation, why_not: str | None, speculative: bool
) -> SeamRules:
    has_tools, defaults, grammar = body.has_tools, server.defaults, _grammar(body)
    in_one_piece = not (body.streamed or _stream_adds_up(body, text, server))
    why_uncut = why_not or (_MEDIA if text.media_parts else None)
    why_uncut = why_uncut or (None if body.is_chat and server.parses_reasoning else grammar)
    why_uncut = why_uncut or _why_uncut(body, has_tools, speculative)
    if body.is_chat:
        why_uncut = why_uncut or server.why_not_chat
        why_uncut = why_uncut or (server.why_not_with_tools if has_tools else None)
    if not why_uncut and in_one_piece:
        why_uncut = "tools without streaming" if has_tools else "reasoning without streaming"
    if why_uncut or defaults is None:
        why_uncut = why_uncut or UNTOLD_DEFAULTS
        return SeamRules(None, why_uncut, has_tools, (), in_one_piece, grammar=grammar)
    penalty = _or_default(body, "frequency_penalty", defaults.frequency_penalty)
    if why_uncut := _why_penalties_reset(body, defaults, penalty):
        return SeamRules(None, why_uncut, has_tools, (), in_one_piece, grammar=grammar)
    asked = defaults.token_limit if body.token_limit is None else body.token_limit
    limit = min((each for each in (asked, defaults.token_cap) if each is not None), default=None)
    if limit is not None and (body.get("min_tokens") or 0) > limit:
        return SeamRules(_ODD_VALUES, _ODD_VALUES, has_tools, (), not body.streamed)
    # A leg that ends at its first token makes the tool parser give up on what it held back. And
    # before the first token there is no running stream beside which a cut could be tried out.
    reuses_first = not has_tools and not (body.is_chat and server.parses_reasoning)
    reuses = not has_tools, reuses_first
    return SeamRules(None, None, has_tools, _stops(body), False, limit, penalty, *reuses, grammar)


def _stream_adds_up(body: Body, text: PromptText, server: Continuation) -> bool:
    """To just the answer that vLLM would give in one piece.

    With tools it does not: vLLM then writes the arguments anew, and shows a broken call as text.
    """
    if body.has_tools or (body.is_chat and server.differs_when_whole):
        return False
    return not _why_pinned(body, text, but_for_choices=True)


@lru_cache(maxsize=1024)
def common_continuation(each: frozenset[Continuation]) -> tuple[Continuation, str | None]:
    """What all the backends of a model do, or why none of its answers can be cut."""
    settled = [continuation for continuation in each if continuation.settled]
    if not settled:
        return Continuation(differs_when_whole=True), "no backend has answered its probes yet"
    if len(settled) > 1:
        unsure = Continuation(
            differs_when_whole=any(server.differs_when_whole for server in settled)
        )
        return unsure, "the backends differ in their parsers or their sampling defaults"
    return settled[0], None


def forwarding_rules(
    body: Body, text: PromptText, dialect: Dialect, why_not: str | None
) -> SeamRules:
    """For a request whose events are passed on as they come, rather than stitched together."""
    why_pinned: str | None = "its engine has no hand-off"
    if dialect.has_seams:
        why_pinned = _MEDIA if text.media_parts else body.api.why_pinned(body)
    why_uncut: str | None = f"{body.api.path} on {dialect.name} cannot go on from token ids"
    if dialect.replays and body.api.has_choices:
        why_uncut = why_not or _why_not_replayed(body, text)
    return SeamRules(why_pinned, why_uncut, False, (), in_one_piece=not body.streamed)


def _why_not_replayed(body: Body, text: PromptText) -> str | None:
    if not body.streamed:
        return "it is not streamed"
    if text.media_parts or text.prompts > 1 or text.ids is not None or _has_odd_values(body):
        return "the form of its prompt"
    if body.stream_options.get("continuous_usage_stats"):
        return "continuous_usage_stats"
    others = (name for name in body.fields if name not in REPLAYED)
    return next((n[:60] for n in others if body.get(n) and (n, body.get(n)) != ("n", 1)), None)


def _has_only_inline_images(body: Body, text: PromptText) -> bool:
    contents = [turn.get("content") for turn in body.get("messages") if isinstance(turn, dict)]
    parts = [part for each in contents if isinstance(each, list) for part in each]
    inline = 0
    for part in parts:
        match part:
            # With a `uuid`, vLLM may take the image from its own cache instead.
            case {"type": "image_url", "image_url": {"url": str(url)}} if "uuid" not in part:
                inline += url.startswith("data:image/")
    return inline == text.media_parts


def _grammar(body: Body) -> str | None:
    """Strict tools have one too, but it leaves the text free until a call begins."""
    if body.fields.keys() <= _COMMON:
        return None
    if body.get("response_format") not in (None, {"type": "text"}):
        return "response_format"
    if body.get("tool_choice") not in (None, "auto", "none"):
        return "tool_choice"
    return body.first_set(("structured_outputs",))


def _why_pinned(body: Body, text: PromptText, but_for_choices: bool = False) -> str | None:
    if text.prompts > 1:
        return "a list of prompts"
    if body.fields.keys() <= _COMMON and body.is_chat:
        limit = body.token_limit
        return None if limit is None or (type(limit) is int and limit > 0) else _ODD_VALUES
    for name in ("best_of",) if but_for_choices else ("n", "best_of"):
        if body.get(name) not in (None, 1):
            return name
    if body.get("prompt_logprobs") is not None:
        return "prompt_logprobs"
    if _has_odd_values(body):
        return _ODD_VALUES
    return body.first_set(_PINS)


def _has_odd_values(body: Body) -> bool:
    """Legs rewrite these fields, which would hide a mistake in them until a token was out."""
    limit, least = body.token_limit, body.get("min_tokens")
    counts = (limit, least, body.get("thinking_token_budget"), body.get("max_completion_tokens"))
    if any(count is not None and (type(count) is not int or count < 0) for count in counts):
        return True
    if limit is not None and (limit == 0 or (least or 0) > limit):
        return True
    stop, bias = body.get("stop"), body.get("logit_bias") or {}
    if stop is not None and not isinstance(stop, str | list):
        return True
    if not isinstance(bias, dict) or not all(
        isinstance(stop, str) and stop for stop in _stops(body)
    ):
        return True
    numbers = (body.get("frequency_penalty") or 0, *bias.values())
    return not all(isinstance(number, int | float) for number in numbers)


def _why_uncut(body: Body, has_tools: bool, speculative: bool) -> str | None:
    if body.fields.keys() <= _COMMON:
        return None
    if name := body.first_set(_STATEFUL):
        return name
    if body.get("include_reasoning") is False:
        return "include_reasoning"
    stops = _stops(body)
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        return "stop"
    # With several tokens in an event, we could not tell at which of them a stop ended.
    if stops and (speculative or body.get("stream_interval") not in (None, 1)):
        return "stop"
    # vLLM matches stops before its parsers take the markup out, and we see only what is left.
    if body.is_chat and stops and (has_tools or any(re.search("[<>]", stop) for stop in stops)):
        return "stop"
    unknown = (name for name in body.fields if name not in _CARRIED)
    if any(_may_steer_sampling(name, body.get(name)) for name in unknown):
        return "an unknown sampling field"
    return None


def _why_penalties_reset(body: Body, defaults: Defaults, frequency_penalty: float) -> str | None:
    if _or_default(body, "presence_penalty", defaults.presence_penalty):
        return "presence_penalty"
    # A bias stands in for the frequency penalty so far, and a repetition penalty would scale it.
    if frequency_penalty and not (
        defaults.bias_is_exact and body.get("repetition_penalty") in (None, 1)
    ):
        return "frequency_penalty"
    return None


def _or_default(body: Body, name: str, default: float) -> Any:
    return default if body.get(name) is None else body.get(name)


def _may_steer_sampling(name: str, value: Any) -> bool:
    """Numbers, switches and lists look like knobs. Text and objects are labels, unless named so."""
    if not isinstance(value, str | dict):
        return value is not None
    return bool(_SAMPLING_WORDS.search(name.lower()))


def _stops(body: Body) -> tuple[str, ...]:
    stop = body.get("stop")
    return (stop,) if isinstance(stop, str) else tuple(stop or ())
