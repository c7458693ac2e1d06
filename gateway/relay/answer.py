"""Stitches the legs into one answer: one id, one role chunk, true usage, and nothing of ours."""

from array import array
from typing import Any

from gateway.relay.progress import Progress
from gateway.relay.request import Request
from gateway.relay.shortcut import Shortcut
from gateway.relay.stops import StopMatcher

Chunk = dict[str, Any]


class Answer:
    def __init__(self, request: Request) -> None:
        body, rules = request.body, request.rules
        self.progress = Progress()
        # Set once the answer can no longer be cut.
        self.why_uncut = rules.why_uncut
        self.started = self.stopped_here = False
        self.tokens = 0
        self.prompt_tokens: int | None = None
        self._is_chat, self._has_tools = body.is_chat, rules.has_tools
        self._id = ("chatcmpl-" if body.is_chat else "cmpl-") + request.request_id
        self._wants_ids = bool(body.get("return_token_ids"))
        # Logprobs belong to a token whether or not it has text.
        logprobs = body.get("logprobs")
        self.shows_every_token = self._wants_ids or not (logprobs is None or logprobs is False)
        self._wants_usage = bool(body.stream_options.get("include_usage")) or not body.streamed
        self._wants_running_usage = self._wants_usage and bool(
            body.stream_options.get("continuous_usage_stats")
        )
        self._stops = None
        if rules.stops:
            self._stops = StopMatcher(rules.stops, bool(body.get("include_stop_str_in_output")))
        self._min_tokens = body.get("min_tokens") or 0
        self._created: int | None = None
        self._open_choices: set[int] = set()
        self._held: list[Chunk] = []
        self._kind = "content" if body.is_chat else "text"
        self._prompt_details: Any = None
        self._envelope: Chunk = {}
        self._shortcut: Shortcut | None = None
        extras = (
            self._stops or rules.has_tools or self.shows_every_token or self._wants_running_usage
        )
        self._is_plain = body.streamed and not extras
        self.begin_leg()

    @property
    def finished(self) -> bool:
        return self.started and not self._open_choices

    @property
    def cached_tokens(self) -> int | None:
        cached = (self._prompt_details or {}).get("cached_tokens")
        return cached if isinstance(cached, int) else None

    def begin_leg(self) -> None:
        """Goes back to the last cut point. Nothing after it has reached the client."""
        self._first_leg = self.prompt_tokens is None and not self.started
        self.progress.pending, self._held = [], []
        self._tokens_before = self.tokens = len(self.progress.output_ids)
        self._characters_before = self.progress.characters
        self._counted: dict[int, int] = {}
        self._usage: Chunk = {}
        self._last_chunk: Chunk = {}

    def note(self, chunk: Chunk) -> None:
        """Learns of the prompt from a chunk, whether or not the chunk is used."""
        if self._tokens_before:
            return
        if usage := chunk.get("usage"):
            self.prompt_tokens = int(usage["prompt_tokens"])
            # A later leg counts the KV that it was sent as cached.
            if self._first_leg and usage.get("prompt_tokens_details"):
                self._prompt_details = dict(usage["prompt_tokens_details"])
        if not self.why_uncut and (ids := prompt_ids_of(chunk)):
            self.progress.prompt_ids = array("i", ids)
            self.prompt_tokens = len(ids)

    def take(self, chunk: Chunk) -> list[Chunk]:
        """Takes a leg's chunk, and returns those that may go to the client now."""
        usage = chunk.pop("usage", None)
        if usage:
            self._usage = usage
        chunk["id"] = self._id
        if self.started:
            chunk["created"] = self._created
        if chunk.get("kv_transfer_params"):
            chunk["kv_transfer_params"] = None
        choices = chunk.get("choices")
        if not choices:
            self._last_chunk = chunk
            return []
        choice = choices[0]
        delta = (choice.get("delta") or {}) if self._is_chat else choice
        ids, finish = choice.get("token_ids"), choice.get("finish_reason")
        text = delta.get(self._kind)
        if self._is_chat and (not text or len(delta) > 1):
            text, other_output = self._read_delta(delta), _has_other_output(delta)
            if not (text or other_output or ids or finish):
                return self._take_empty(chunk, choice, delta, usage)
            if other_output and not self.why_uncut:
                self.why_uncut = "a tool call has begun"
        else:
            other_output = False
        self._count(choice, ids, usage, bool(text or other_output))
        if not self._wants_ids and "token_ids" in choice:
            choice["token_ids"] = None
        if choice.get("prompt_token_ids") and (self._tokens_before or not self._wants_ids):
            choice["prompt_token_ids"] = None
        if self._characters_before and not self._is_chat and choice.get("logprobs"):
            offsets = choice["logprobs"]["text_offset"]
            choice["logprobs"]["text_offset"] = [self._characters_before + o for o in offsets]
        if not self.why_uncut:
            if text and ids:
                parsed = self._has_tools or self._kind.startswith("reasoning")
                self.progress.advance(ids, text, self._kind.partition("_")[0], parsed)
            elif ids:
                self.progress.pending += ids
                if finish == "length" and self._kind.startswith("reasoning"):
                    self.progress.reasoning_tokens += len(self.progress.pending)
        if self._wants_running_usage:
            chunk["usage"] = self._total_usage()
        if not (text or finish or other_output):
            if self.shows_every_token:
                self._held.append(chunk)
            return []
        out = [chunk]
        if self._stops:
            out = self._match_stops(self._stops, chunk, choice, delta, text or "")
        if self._held or not self.started:
            out, self._held = self._held + out, []
            self._start(out, chunk)
        if len(self._counted) > 1 or choice.get("finish_reason"):
            self._track_choice(choice)
        return out

    def take_plain(self, event: bytes) -> bytes | None:
        """As `take`, for a raw event of one plain token in mid-leg. `None` if it is not that."""
        nth = self.tokens - self._tokens_before + 1
        if not self._shortcut or nth == 1 or self.why_uncut or self.progress.pending:
            return None
        if self._kind.startswith("reasoning") or not (found := self._shortcut.rewrite(event, nth)):
            return None
        self.tokens += 1
        self._counted[0] = nth
        self.progress.advance_by_plain_token(found[1])
        return found[0]

    def take_whole(self, body: Chunk) -> None:
        """Makes an answer that came in one piece fit for the client."""
        usage = body.get("usage") or {}
        self.tokens = int(usage.get("completion_tokens") or 0)
        self.prompt_tokens = int(usage.get("prompt_tokens") or 0)
        body["id"] = self._id
        if body.get("kv_transfer_params"):
            body["kv_transfer_params"] = None
        if usage.get("prompt_tokens_details") and not self._first_leg:
            usage["prompt_tokens_details"] |= self._prompt_details or {"cached_tokens": 0}

    def closing_chunks(self) -> list[Chunk]:
        if not self._wants_usage:
            return []
        chunk = self._last_chunk or self._envelope
        return [chunk | {"choices": [], "usage": self._total_usage(final=True)}]

    def _read_delta(self, delta: Chunk) -> str:
        """The delta's last text. One delta can end the reasoning and begin the content."""
        kinds = [k for k in ("reasoning_content", "reasoning", "content") if delta.get(k)]
        if not kinds:
            return ""
        if self._stops and kinds[-1] != self._kind and (held := self._stops.flush()):
            delta[self._kind] = held + (delta.get(self._kind) or "")
        self._kind = kinds[-1]
        return str(delta[self._kind])

    def _take_empty(self, chunk: Chunk, choice: Chunk, delta: Chunk, usage: Any) -> list[Chunk]:
        """A role chunk waits for the first token, so that until then a request can start again."""
        if "role" not in delta:
            self._count(choice, None, usage, has_output=False)
        if self._tokens_before or not ("role" in delta or choice.get("logprobs")):
            return []
        if not self._wants_ids and chunk.get("prompt_token_ids"):
            chunk["prompt_token_ids"] = None
        if self._wants_running_usage:
            chunk["usage"] = self._total_usage(final="role" in delta)
        self._open_choices.add(choice.get("index", 0))
        self._held.append(chunk)
        return []

    def _count(self, choice: Chunk, ids: list[int] | None, usage: Any, has_output: bool) -> None:
        index = choice.get("index", 0)
        before = self._counted.get(index, 0)
        seen = before + (len(ids) if ids else has_output)
        self._counted[index] = total = max(usage["completion_tokens"], before) if usage else seen
        self.tokens += total - before
        if not self.why_uncut and (total != seen or (has_output and not ids)):
            self.why_uncut = "the backend did not give every token id"

    def _match_stops(
        self, stops: StopMatcher, chunk: Chunk, choice: Chunk, delta: Chunk, text: str
    ) -> list[Chunk]:
        text, stop = stops.feed(text, armed=self.tokens > self._min_tokens)
        if stop is not None:
            choice["finish_reason"], choice["stop_reason"] = "stop", stop
            self.stopped_here = True
        elif choice.get("finish_reason"):
            text += stops.flush()
        if text or self._kind in delta:
            delta[self._kind] = text
            if self._is_chat:
                choice["delta"] = delta
        worth_sending = any(delta.values()) if self._is_chat else text
        return (
            [chunk]
            if worth_sending or choice.get("finish_reason") or self.shows_every_token
            else []
        )

    def _start(self, out: list[Chunk], chunk: Chunk) -> None:
        if self.started:
            return
        self.started, self._created = True, chunk.get("created")
        self._envelope = {key: chunk.get(key) for key in ("id", "object", "created", "model")}
        self._shortcut = Shortcut(self._envelope) if self._is_plain else None
        self._open_choices.update(each["choices"][0].get("index", 0) for each in (*out, chunk))
        if not self.why_uncut and self.progress.prompt_ids is None:
            self.why_uncut = "the backend did not give the prompt's token ids"

    def _track_choice(self, choice: Chunk) -> None:
        if choice.get("finish_reason"):
            self._open_choices.discard(choice.get("index", 0))
        else:
            self._open_choices.add(choice.get("index", 0))

    def _total_usage(self, final: bool = False) -> Chunk:
        usage = dict(self._usage)
        if self._first_leg and self._last_chunk and usage:
            return usage
        prompt = self.prompt_tokens or 0
        usage |= {"prompt_tokens": prompt, "total_tokens": prompt + self.tokens}
        usage["completion_tokens"] = self.tokens
        usage.pop("prompt_tokens_details", None)
        if final and self._prompt_details:
            details = self._prompt_details.items()
            usage["prompt_tokens_details"] = {k: v for k, v in details if v is not None}
        if self.progress.reasoning_tokens and self._tokens_before:
            usage["completion_tokens_details"] = {
                "reasoning_tokens": self.progress.reasoning_tokens
            }
        elif final and usage.get("completion_tokens_details") is None:
            usage.pop("completion_tokens_details", None)
        return usage


def prompt_ids_of(chunk: Chunk) -> list[int] | None:
    """Chat has them in its role chunk, and completions in the first choice."""
    choices = chunk.get("choices") or [{}]
    ids: list[int] | None = chunk.get("prompt_token_ids") or choices[0].get("prompt_token_ids")
    return ids


def _has_other_output(delta: Chunk) -> bool:
    plain = ("role", "content", "reasoning", "reasoning_content")
    return any(value for key, value in delta.items() if key not in plain)
