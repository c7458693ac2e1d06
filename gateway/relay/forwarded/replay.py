"""Goes on with a chat or completion on llama.cpp or SGLang, from token ids.

Neither streams a chat's token ids, but an event is the text of a token. So each event is
tokenized by itself, and the result must be as many tokens as were counted, with the same text.
"""

from typing import Any

import httpx
import msgspec

from gateway.prompts.body import Route
from gateway.prompts.seams import REPLAYED
from gateway.relay.faults import token_count
from gateway.relay.request import Request

Json = dict[str, Any]

_ONLY_IN_CHAT = ("messages", "chat_template_kwargs")
_LIMITS = ("max_completion_tokens", "max_tokens")
IDS_UNKNOWN = "the token ids of its text so far cannot be told for sure"


class Replay:
    def __init__(self, request: Request) -> None:
        self.why_not: str | None = None
        # Set once it has been resumed.
        self.leg_body: bytes | None = None
        self._request, self._is_chat = request, request.body.is_chat
        # A completion has other sampling defaults than a chat, on an engine that takes ids in both.
        self._as_chat = self._is_chat and bool(request.dialect.chat_ids_field)
        self.path = Route.CHAT if self._as_chat else Route.COMPLETIONS
        self._pieces: list[str] = []
        self._envelope: Json = {}
        self._prompt_tokens = self._kept = self._tokens = 0

    def note(self, chunk: Json, in_leg: int | None) -> None:
        """Takes a chunk that is going to the client, and its leg's count of tokens, if any."""
        if not self._envelope:
            self._envelope = {key: chunk.get(key) for key in ("id", "object", "created", "model")}
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if any(value for key, value in delta.items() if key not in ("role", "content")):
                self.why_not = "its reasoning would be lost"
            if text := str(delta.get("content") or choice.get("text") or ""):
                self._pieces.append(text)
                self._tokens = self._tokens + 1 if in_leg is None else self._kept + in_leg

    async def is_exact(self, client: httpx.AsyncClient) -> bool:
        found = await self._find_ids(client)
        return bool(found and found[1] is not None)

    async def resume(self, client: httpx.AsyncClient) -> bool:
        """Writes the next leg's body, if any token is left. False if it cannot go on there."""
        request, body, self.leg_body = self._request, self._request.body, None
        if (found := await self._find_ids(client)) is None:
            return False
        prompt, output = found
        if output is None:
            self.why_not = IDS_UNKNOWN
            return False
        self._prompt_tokens, self._kept, ids = len(prompt), len(output), prompt + output
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        limit = limit or (None if self._is_chat else request.dialect.completion_limit)
        left = [limit - self._kept] if limit else []
        left += [request.max_model_len - len(ids) - 1] if request.max_model_len else []
        if min(left, default=1) < 1:
            return True
        not_sent = _LIMITS if self._as_chat else _LIMITS + _ONLY_IN_CHAT
        fields = {k: v for k, v in body.fields.items() if k in REPLAYED and k not in not_sent}
        fields[request.dialect.chat_ids_field if self._as_chat else "prompt"] = ids
        fields |= request.dialect.counting_each_event({"include_usage": True})
        self.leg_body = msgspec.json.encode(fields | ({"max_tokens": min(left)} if left else {}))
        return True

    def rewrite(self, chunk: Json) -> list[Json]:
        """A resumed leg's chunk, as the first leg would have written it."""
        chunk |= self._envelope
        for choice in chunk.get("choices") or () if self._is_chat else ():
            text = choice.pop("text", "")
            delta = choice.get("delta") or ({"content": text} if text else {})
            choice["delta"] = {name: value for name, value in delta.items() if name != "role"}
            if any(value for name, value in choice["delta"].items() if name != "content"):
                self.why_not = "its text went on as reasoning"
                raise ValueError(self.why_not)
        parts = [chunk] if chunk.get("choices") else []
        if usage := chunk.pop("usage", None):
            usage = self._usage(token_count(usage["completion_tokens"]))
            parts.append(chunk | {"choices": [], "usage": usage})
        return parts

    def last_events(self) -> list[Json]:
        """For an answer that had reached its limit when its backend failed."""
        choice = {"index": 0, "text": "", "finish_reason": "length", "logprobs": None}
        return self.rewrite({"choices": [choice], "usage": {"completion_tokens": 0}})

    def _usage(self, in_leg: int) -> Json:
        prompt, output = self._prompt_tokens, self._kept + in_leg
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }

    async def _find_ids(
        self, client: httpx.AsyncClient
    ) -> tuple[list[int], list[int] | None] | None:
        """The prompt's, and the answer's if they are sure. `None` if the backend did not answer."""
        request, dialect, pieces = self._request, self._request.dialect, list(self._pieces)
        prompt = await dialect.prompt_ids(client, request.model, request.body.get)
        output = await dialect.tokenize_each(client, request.model, pieces) if pieces else []
        if not prompt or output is None:
            return None
        # After a token of the prompt, since some tokenizers put a space before text that is alone.
        before = await dialect.detokenize(client, request.model, prompt[-1:])
        text = await dialect.detokenize(client, request.model, prompt[-1:] + output)
        if before is None or text is None:
            return None
        is_sure = len(output) == self._tokens and text == before + "".join(pieces)
        return prompt, output if is_sure else None
