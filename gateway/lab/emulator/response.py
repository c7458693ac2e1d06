"""One request's answer in vLLM's own shapes, streamed or whole. It does no I/O."""

import msgspec

from gateway.backends.legs import Json
from gateway.lab.emulator.choice import Choice
from gateway.lab.emulator.params import Params, StreamOptions
from gateway.lab.emulator.setup import Setup


def event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)


class Response:
    def __init__(
        self, params: Params, is_chat: bool, envelope: Json, max_model_len: int, setup: Setup
    ) -> None:
        """`envelope` has the id, time, model and fingerprint. Raises `Rejected`."""
        self.params, self.is_chat = params, is_chat
        params.take_defaults(setup)
        prompts = params.prompts(is_chat)
        self.choices: list[Choice] = []
        for prompt in prompts:
            limit = params.limit(is_chat, len(prompt), max_model_len, setup)
            for _ in range(params.n or 1):
                self.choices.append(
                    Choice(len(self.choices), prompt, limit, params, is_chat, setup)
                )
        self.cached_tokens = 0
        self.transfer: Json | None = None
        self._reasons = setup.reasons and is_chat
        self._prompt_tokens = sum(map(len, prompts))
        self._fingerprint = {"system_fingerprint": envelope["system_fingerprint"]}
        self._head: Json = {
            "id": ("chatcmpl-" if is_chat else "cmpl-") + envelope["id"],
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "created": envelope["created"],
            "model": envelope["model"],
        }
        options = params.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._running_usage = options.include_usage and options.continuous_usage_stats
        self._opened = False

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def events(self, choice: Choice) -> list[bytes]:
        """The events that are due now that `choice` has more tokens."""
        waiting = len(choice.output) - choice.reported
        if choice.reported and waiting < self.params.stream_interval and not choice.finish_reason:
            return []
        events = self._role_chunks() if self.is_chat and not self._opened else []
        self._opened = True
        report = choice.report()
        # Only a chat's parser withholds an event. A completion has one for part of a character too.
        shown = ("delta", "token_ids", "logprobs", "finish_reason")
        if not self.is_chat or any(report.get(key) for key in shown):
            chunk: Json = self._head | {"choices": [report]}
            if self._running_usage:
                chunk["usage"] = self._usage([choice]) | self._reasoning([choice], self.is_chat)
            if self.finished and not self._final_usage:
                chunk |= self._fingerprint
            chunk["kv_transfer_params"] = self.transfer if choice.finish_reason else None
            events.append(event(chunk))
        if self.finished:
            if self._final_usage:
                usage = self._usage(self.choices) | self._details(whole=False)
                usage |= self._reasoning(self.choices, False)
                events.append(
                    event(self._head | {"choices": [], "usage": usage} | self._fingerprint)
                )
            events.append(b"data: [DONE]\n\n")
        return events

    def whole(self) -> Json:
        usage = self._usage(self.choices) | self._details(whole=True)
        body: Json = self._head | {
            "choices": [self._whole_choice(choice) for choice in self.choices]
        }
        body |= {"service_tier": None, **self._fingerprint}
        body["usage"] = usage | self._reasoning(self.choices, True)
        if self.is_chat:
            body["object"] = "chat.completion"
            body |= {"prompt_logprobs": None, **self._prompt_fields()}
        return body | {
            "kv_transfer_params": self.transfer,
            "ec_transfer_params": None,
            "metrics": None,
        }

    def _whole_choice(self, choice: Choice) -> Json:
        report: Json = choice.report() | {"routed_experts": None}
        if not self.is_chat:
            return report | {"prompt_logprobs": None}
        delta = report.pop("delta")
        for call in delta.get("tool_calls", ()):
            del call["index"]
        nulls = dict.fromkeys(("refusal", "audio", "function_call", "reasoning"))
        message = {"role": "assistant", "content": None if delta else "", **nulls, **delta}
        return report | {"message": message}

    def _role_chunks(self) -> list[bytes]:
        chunks = []
        for choice in self.choices:
            delta = {"role": "assistant", "content": ""}
            role = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
            chunk = self._head | {"choices": [role]}
            if self._running_usage:
                chunk["usage"] = self._usage([]) | self._details(True) | self._reasoning([], True)
            chunks.append(event(chunk | self._prompt_fields()))
        return chunks

    def _prompt_fields(self) -> Json:
        ids = self.choices[0].prompt if self.params.return_token_ids else None
        return {"prompt_token_ids": ids, "prompt_text": None}

    def _usage(self, choices: list[Choice]) -> Json:
        prompt, output = self._prompt_tokens, sum([len(choice.output) for choice in choices])
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
        }

    def _details(self, whole: bool) -> Json:
        details: Json = {"cached_tokens": self.cached_tokens}
        if self.is_chat or whole:
            details["created_cache_tokens"] = 0 if self.is_chat else None
        return {"prompt_tokens_details": details | ({"multimodal_tokens": None} if whole else {})}

    def _reasoning(self, choices: list[Choice], or_null: bool) -> Json:
        if self._reasons:
            tokens = sum(choice.reasoning_tokens for choice in choices)
            return {"completion_tokens_details": {"reasoning_tokens": tokens}}
        return {"completion_tokens_details": None} if or_null else {}
