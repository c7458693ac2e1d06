"""Goes on with a chat or completion on llama.cpp or SGLang, as a completion from token ids.

Neither streams a chat's token ids. So the new backend itself tokenizes the prompt with the
text so far, which costs nothing until a stream has to move.
"""

from typing import Any

import msgspec

from gateway.prompts.seams import REPLAYED
from gateway.relay.request import Request
from gateway.relay.usage import token_count

Json = dict[str, Any]

_NOT_SENT_ON = ("messages", "max_completion_tokens", "chat_template_kwargs")


class Replay:
    def __init__(self, request: Request) -> None:
        self.why_not: str | None = None
        self.resumed = False
        self._request, self._is_chat = request, request.body.is_chat
        self._pieces: list[str] = []
        self._envelope: Json = {}
        self._prompt_tokens = self._kept = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def note(self, chunk: Json) -> None:
        """Takes a chunk that is going to the client."""
        if not self._envelope:
            self._envelope = {key: chunk.get(key) for key in ("id", "object", "created", "model")}
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if any(value for key, value in delta.items() if key not in ("role", "content")):
                self.why_not = "its reasoning would be lost"
            self._pieces.append(str(delta.get("content") or choice.get("text") or ""))

    def leg_body(self, prompt_tokens: int, ids: list[int]) -> bytes | None:
        """`ids` are the prompt's and the text's together. `None` if no token is left to make."""
        request, body = self._request, self._request.body
        self.resumed, self._prompt_tokens = True, prompt_tokens
        self._kept = max(len(ids) - prompt_tokens, 0)
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        limit = limit or (None if self._is_chat else request.dialect.completion_limit)
        left = [limit - self._kept] if limit else []
        left += [request.max_model_len - len(ids) - 1] if request.max_model_len else []
        if min(left, default=1) < 1:
            return None
        fields = {k: v for k, v in body.fields.items() if k in REPLAYED and k not in _NOT_SENT_ON}
        fields |= {"prompt": ids, "stream_options": {"include_usage": True}}
        return msgspec.json.encode(fields | ({"max_tokens": min(left)} if left else {}))

    def rewrite(self, chunk: Json) -> Json:
        """A resumed leg's chunk, as the first leg would have written it."""
        chunk |= self._envelope
        for choice in chunk.get("choices") or () if self._is_chat else ():
            text = choice.pop("text", "")
            choice["delta"] = {"content": text} if text else {}
        if usage := chunk.get("usage"):
            chunk["usage"] = self._usage(token_count(usage["completion_tokens"]))
        return chunk

    def last_chunks(self) -> list[Json]:
        """For an answer that had reached its limit when its backend failed."""
        choice: Json = {"index": 0, "finish_reason": "length", "logprobs": None}
        choice["delta" if self._is_chat else "text"] = {} if self._is_chat else ""
        return [self._envelope | {"choices": [choice], "usage": self._usage(0)}]

    def _usage(self, in_leg: int) -> Json:
        prompt, output = self._prompt_tokens, self._kept + in_leg
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }
