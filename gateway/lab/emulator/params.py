"""Validates a request as vLLM does."""

from typing import Annotated, Any

import msgspec

from gateway.lab.emulator import vocabulary
from gateway.lab.emulator.setup import Setup


class Rejected(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        kinds = {400: "BadRequestError", 404: "NotFoundError"}
        kind = kinds.get(status, "InternalServerError")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Params(msgspec.Struct):
    """Unknown fields are ignored."""

    model: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt: str | list[Any] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    stream_interval: Annotated[int, msgspec.Meta(ge=1)] = 1
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    temperature: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool = False
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    logprobs: bool | int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    include_reasoning: bool = True
    continue_final_message: bool = False
    echo: bool | None = False
    return_prompt_text: bool | None = False
    return_token_ids: bool | None = False
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    kv_transfer_params: dict[str, Any] | None = None
    vllm_xargs: dict[str, Any] | None = None
    # Set by `limit`.
    max_tokens_in_force: int = 0

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None and self.logprobs is not False

    @property
    def transfer(self) -> dict[str, Any]:
        return self.kv_transfer_params or {}

    def forced_ids(self) -> list[int] | None:
        """Of the one form of structural tag that is emulated: given tokens, and then any."""
        try:
            tag = msgspec.json.decode((self.structured_outputs or {})["structural_tag"])
            *tokens, rest = tag["format"]["elements"]
            ids = [int(each["token"]) for each in tokens]
        except (LookupError, TypeError, ValueError):
            return None
        is_known = all(0 <= token < len(vocabulary.PIECES) for token in ids)
        return ids if is_known and rest == {"type": "any_tokens"} else None

    def prompts(self, is_chat: bool) -> list[list[int]]:
        try:
            prompts = [self._chat_prompt()] if is_chat else self._completion_prompts()
        except (TypeError, KeyError, AttributeError, msgspec.ValidationError):
            field = "messages" if is_chat else "prompt"
            raise Rejected(400, f"1 validation error in body.{field}", f"body.{field}") from None
        if not prompts or not all(prompts):
            raise Rejected(400, "The prompt cannot be empty.", "prompt")
        return prompts

    def take_defaults(self, setup: Setup) -> None:
        for name in ("frequency_penalty", "presence_penalty", "repetition_penalty"):
            if getattr(self, name) is None:
                setattr(self, name, getattr(setup, name))

    def limit(self, is_chat: bool, prompt_tokens: int, max_model_len: int, setup: Setup) -> int:
        asked = self.max_completion_tokens if is_chat else None
        asked = self.max_tokens if asked is None else asked
        asked = 16 if asked is None and not is_chat else asked
        if asked is not None and asked < 1:
            raise Rejected(400, f"max_tokens must be at least 1, got {asked}.", "max_tokens")
        if asked is not None and asked > max_model_len:
            message = f"max_tokens={asked} cannot be greater than max_model_len={max_model_len}."
            raise Rejected(400, message, "max_tokens")
        if prompt_tokens + (asked or 1) > max_model_len:
            message = (
                f"This model's maximum context length is {max_model_len} tokens. However, your "
                f"prompt contains {prompt_tokens} input tokens and asks for {asked or 1} more."
            )
            raise Rejected(400, message, "input_tokens")
        limit = asked or max_model_len - prompt_tokens
        if setup.token_limit and (setup.caps or not asked):
            limit = min(limit, setup.token_limit)
        self.max_tokens_in_force = limit
        if self.min_tokens > limit:
            raise Rejected(400, f"min_tokens must be at most max_tokens={limit}.", "min_tokens")
        return limit

    def _chat_prompt(self) -> list[int]:
        if not self.messages:
            raise KeyError("messages")
        parts = [
            p for m in self.messages if isinstance(m.get("content"), list) for p in m["content"]
        ]
        has_media = any(vocabulary.text_of(part) is None for part in parts)
        ignores_ids = self.echo or self.return_prompt_text or has_media
        if (ids := self.transfer.get("prompt_token_ids")) and not ignores_ids:
            return msgspec.convert(ids, list[int])
        ids = vocabulary.render_chat(self.messages, self.tools)
        return self._truncated(ids[:-2] if self.continue_final_message else ids)

    def _completion_prompts(self) -> list[list[int]]:
        prompt: Any = self.prompt
        single = isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))
        return [
            self._truncated(
                vocabulary.encode(each)
                if isinstance(each, str)
                else msgspec.convert(each, list[int])
            )
            for each in ([prompt] if single else prompt)
        ]

    def _truncated(self, ids: list[int]) -> list[int]:
        return ids[-self.truncate_prompt_tokens :] if self.truncate_prompt_tokens else ids


def parse(data: bytes) -> Params:
    try:
        params = msgspec.json.decode(data, type=Params, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise Rejected(400, f"1 validation error: {error}", "body") from None
    if params.stream_options and not params.stream:
        message = "Stream options can only be defined when `stream=True`."
        raise Rejected(400, message, "stream_options")
    if (params.temperature or 0) < 0:
        message = f"temperature must be non-negative, got {params.temperature}."
        raise Rejected(400, message, "temperature")
    if "" in params.stops:
        raise Rejected(400, "stop cannot contain an empty string.", "stop")
    return params
