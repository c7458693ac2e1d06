"""Builds, from an answer's chunks, the body that vLLM gives when it is not streaming."""

from collections import defaultdict
from functools import partial
from itertools import accumulate

import msgspec

from gateway.backends.legs import Json
from gateway.errors import Refusal

_CHAT_NULLS = ("prompt_logprobs", "prompt_token_ids", "prompt_text")
_NULLS = ("kv_transfer_params", "ec_transfer_params", "metrics")


class Assembly:
    """For an answer with no tools. See `prompts.seams` for those that are asked for in one piece.

    It leaves out the few nulls of vLLM's that OpenAI's specification does not allow.
    """

    def __init__(self, is_chat: bool, most_bytes: float) -> None:
        self._is_chat, self._most_bytes, self._bytes = is_chat, most_bytes, 0
        self._body: Json = {}
        self._choices: defaultdict[int, _Choice] = defaultdict(partial(_Choice, is_chat))

    def add(self, chunk: Json) -> None:
        for choice in chunk["choices"]:
            self._bytes += self._choices[int(choice.get("index", 0))].add(choice)
        if self._bytes > self._most_bytes:
            message = f"The answer is over the limit of {self._most_bytes} bytes."
            advice = "Stream it, or ask for fewer choices, tokens or logprobs."
            raise Refusal(400, f"{message} {advice}", "answer_too_large")
        self._body |= {key: value for key, value in chunk.items() if value is not None}

    def body(self) -> Json:
        body = dict(self._body)
        for key in ("service_tier", *_CHAT_NULLS * self._is_chat, *_NULLS):
            body.setdefault(key, None)
        if details := body["usage"].get("prompt_tokens_details"):
            details.setdefault("created_cache_tokens", None)
            details.setdefault("multimodal_tokens", None)
        kind = "chat.completion" if self._is_chat else "text_completion"
        choices = [self._choices[index].whole() for index in sorted(self._choices)]
        return body | {"object": kind, "choices": choices}


class _Choice:
    def __init__(self, is_chat: bool) -> None:
        self._is_chat = is_chat
        self._others: Json = {}
        self._texts: dict[str, list[str]] = {}
        # As JSON, with a comma before each item. Decoded, they would take several times as much.
        self._logprobs: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._token_ids: list[int] = []

    def add(self, choice: Json) -> int:
        """Returns the size of its text and logprobs."""
        size = 0
        delta = choice.pop("delta", None) if self._is_chat else {"text": choice.pop("text", "")}
        for kind, text in (delta or {}).items():
            if kind != "role" and isinstance(text, str):
                self._texts.setdefault(kind, []).append(text)
                size += len(text)
        for key, values in (choice.pop("logprobs", None) or {}).items():
            items = b"".join([b"," + msgspec.json.encode(value) for value in values or ()])
            self._logprobs[key] += items
            size += len(items)
        self._token_ids += choice.pop("token_ids", None) or ()
        self._others |= {key: value for key, value in choice.items() if value is not None}
        return size

    def whole(self) -> Json:
        texts = {kind: "".join(parts) for kind, parts in self._texts.items()}
        choice: Json = {"index": 0}
        if self._is_chat:
            extras = dict.fromkeys(("refusal", "audio", "reasoning"))
            choice["message"] = {"role": "assistant", "content": "", **extras, **texts}
            if any(texts.values()) and not texts.get("content"):
                choice["message"]["content"] = None
        else:
            choice |= {"text": texts.get("text", ""), "prompt_logprobs": None}
            choice["prompt_token_ids"] = None
        logprobs: Json = {k: msgspec.Raw(b"[" + v[1:] + b"]") for k, v in self._logprobs.items()}
        if "text_offset" in logprobs:
            # In one piece, vLLM measures offsets by the tokens rather than by the text.
            lengths = [len(token) for token in msgspec.json.decode(logprobs["tokens"])]
            logprobs["text_offset"] = list(accumulate(lengths[:-1], initial=0))
        choice |= {"logprobs": logprobs or None, "token_ids": self._token_ids or None}
        choice |= dict.fromkeys(
            ("finish_reason", "stop_reason", "routed_experts", "weight_versions")
        )
        return choice | self._others
