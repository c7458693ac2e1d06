"""Goes on with a chat or completion on llama.cpp or SGLang, from the text that its client has.

Neither streams a chat's token ids, but an event is the text of a token. So each event is
tokenized by itself, and the result must be as many tokens as were counted, with the same text.
"""

from gateway.apis import COMPLETIONS, Api
from gateway.backends.faults import Fault, token_count
from gateway.backends.legs import Asking, Json
from gateway.prompts.seams import REPLAYED
from gateway.relay.commit_point import CommitPoint
from gateway.relay.request import RelayRequest
from gateway.relay.resume.base import Resume

_ONLY_IN_CHAT = ("messages", "chat_template_kwargs")
_IDS_UNKNOWN = "the token ids of its text so far cannot be told for sure"


class FromText(Resume):
    def __init__(self, request: RelayRequest, commit: CommitPoint) -> None:
        super().__init__(None)
        self._request, self._commit, self._is_chat = request, commit, request.body.is_chat
        self._pieces: list[str] = []
        self._envelope: Json = {}
        self._tokens = 0
        # What the running leg was given. Both are empty until it has been resumed.
        self._prompt: list[int] = []
        self._kept: list[int] = []

    @property
    def kept_tokens(self) -> int:
        return self._tokens

    def check_cut(self) -> Asking[str | None]:
        if self.why_not or not self._commit.has_begun or self._commit.is_final:
            return self.why_not or "it is not running"
        found = yield from self._find_ids()
        return None if found and found[1] is not None else _IDS_UNKNOWN

    def check_backend(self) -> Asking[Fault | None]:
        if (found := (yield from self._find_ids())) is None:
            return Fault.LOST
        self._prompt, self._kept = found[0], found[1] or []
        self.why_not = _IDS_UNKNOWN if found[1] is None else None
        return None

    def carry_on(self, api: Api, fields: Json) -> tuple[Api, Json] | None:
        if not self._prompt:
            return api, fields
        request, dialect, ids = self._request, self._request.dialect, self._prompt + self._kept
        limit = request.asked_limit or (None if self._is_chat else dialect.completion_limit)
        left = [limit - len(self._kept)] if limit else []
        left += [request.max_model_len - len(ids) - 1] if request.max_model_len else []
        if min(left, default=1) < 1:
            return None
        # A completion has other sampling defaults than a chat, on an engine that takes ids in both.
        as_chat = self._is_chat and bool(dialect.chat_ids_field)
        not_sent = api.limit_fields if as_chat else api.limit_fields + _ONLY_IN_CHAT
        fields = {k: v for k, v in fields.items() if k in REPLAYED and k not in not_sent}
        fields[dialect.chat_ids_field if as_chat else "prompt"] = ids
        # With no limit, SGLang would refuse the rest of the context if its KV were smaller.
        room = {"max_tokens": min(left)} if left and (limit or not as_chat) else {}
        return api if as_chat else COMPLETIONS, fields | room

    def take(self, chunk: Json, data: bytes) -> list[tuple[Json, bytes]]:
        """A leg's chunk as the first leg would have written it, with its bytes if they hold."""
        in_leg = self._request.dialect.take_count(chunk)
        if not self._envelope:
            self._envelope = {key: chunk.get(key) for key in ("id", "object", "created", "model")}
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if any(value for key, value in delta.items() if key not in ("role", "content")):
                self.why_not = "its reasoning would be lost"
                if self._prompt:
                    self.why_not = "its text went on as reasoning"
                    raise ValueError(self.why_not)
            if text := str(delta.get("content") or choice.get("text") or ""):
                self._pieces.append(text)
                self._tokens = self._tokens + 1 if in_leg is None else len(self._kept) + in_leg
        return self._rewrite(chunk) if self._prompt else [(chunk, b"" if in_leg else data)]

    def last_events(self) -> list[tuple[Json, bytes]]:
        """For an answer that had reached its limit when its backend failed."""
        choice = {"index": 0, "text": "", "finish_reason": "length", "logprobs": None}
        return self._rewrite({"choices": [choice], "usage": {"completion_tokens": 0}})

    def _rewrite(self, chunk: Json) -> list[tuple[Json, bytes]]:
        chunk |= self._envelope
        for choice in chunk.get("choices") or () if self._is_chat else ():
            text = choice.pop("text", "")
            delta = choice.get("delta") or ({"content": text} if text else {})
            choice["delta"] = {name: value for name, value in delta.items() if name != "role"}
        parts = [(chunk, b"")] if chunk.get("choices") else []
        if usage := chunk.pop("usage", None):
            prompt = len(self._prompt)
            output = len(self._kept) + token_count(usage["completion_tokens"])
            # What this leg found cached is no measure of the prompt.
            usage.pop("prompt_tokens_details", None)
            usage |= {"prompt_tokens": prompt, "completion_tokens": output}
            usage["total_tokens"] = prompt + output
            parts.append((chunk | {"choices": [], "usage": usage}, b""))
        return parts

    def _find_ids(self) -> Asking[tuple[list[int], list[int] | None] | None]:
        """The prompt's, and the answer's if they are sure. `None` if the backend did not reply."""
        dialect, model, pieces = self._request.dialect, self._request.model, self._pieces
        prompt = yield from dialect.prompt_ids(model, self._request.body.get)
        output = (yield from dialect.tokenize_each(model, pieces)) if pieces else []
        if not prompt or output is None:
            return None
        # After a token of the prompt, since some tokenizers put a space before text that is alone.
        before = yield from dialect.detokenize(model, prompt[-1:])
        text = yield from dialect.detokenize(model, prompt[-1:] + output)
        if before is None or text is None:
            return None
        is_sure = len(output) == self._tokens and text == before + "".join(pieces)
        return prompt, output if is_sure else None
