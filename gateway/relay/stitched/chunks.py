"""Rewrites the legs' chunks as one answer's: one id, one role chunk, and true usage."""

from typing import Any

import msgspec

from gateway.prompts.body import Route
from gateway.relay.request import Request
from gateway.relay.stitched.progress import Progress
from gateway.relay.stitched.stops import StopMatcher
from gateway.relay.stitched.usage import Usage

Chunk = dict[str, Any]

CHAT_TEXT = ("reasoning_content", "reasoning", "content")
_LAST_FIRST, _PLAIN_FIELDS = CHAT_TEXT[::-1], frozenset(("role", *CHAT_TEXT))


class Chunks:
    def __init__(self, request: Request) -> None:
        body, rules = request.body, request.rules
        self.progress = Progress()
        self.usage = Usage()
        # Set once the answer can no longer be cut.
        self.why_uncut = rules.why_uncut
        self.started = self.stopped_here = False
        self._is_chat = body.is_chat
        self.id = ("chatcmpl-" if body.is_chat else "cmpl-") + request.request_id

        self._wants_ids = bool(body.get("return_token_ids"))
        # Logprobs belong to a token whether or not it has text.
        logprobs = body.get("logprobs")
        self.shows_every_token = self._wants_ids or not (logprobs is None or logprobs is False)
        options = body.stream_options
        self._wants_usage = bool(options.get("include_usage")) or not body.streamed
        self._wants_running_usage = self._wants_usage and options.get("continuous_usage_stats")
        keep_stop = bool(body.get("include_stop_str_in_output"))
        self._stops = StopMatcher(rules.stops, keep_stop) if rules.stops else None
        self._min_tokens = body.get("min_tokens") or 0
        # A message's first event has the prompt's usage.
        self._opens_with_usage = self._wants_running_usage or request.route == Route.MESSAGES
        self._holds_calls, self.is_in_held_call = request.holds_tool_calls, False
        extras = rules.stops or self.shows_every_token
        self._is_plain = body.streamed and not (extras or self._wants_running_usage)

        self.envelope: Chunk = {}
        self._open_choices: set[int] = set()
        # The delta's field that text last came in.
        self._kind = "content" if body.is_chat else "text"
        # Chunks with no text wait for the next text, so that a cut can drop them.
        self._held: list[Chunk] = []
        self._usage_chunk: Chunk = {}
        self._last_chunk: Chunk = {}
        self.finish_reasons: list[str] = []
        self._characters_before = 0

    @property
    def finished(self) -> bool:
        return self.started and not self._open_choices

    def begin_leg(self) -> None:
        """Goes back to the last cut point. Nothing after it has reached the client."""
        self.progress.pending, self._held, self._usage_chunk = [], [], {}
        self._characters_before, self.is_in_held_call = self.progress.characters, False
        self.usage.begin_leg(len(self.progress.output_ids))

    def note(self, chunk: Chunk) -> None:
        """Learns of the prompt from a chunk, whether or not the chunk is used."""
        if chunk.get("usage"):
            self.usage.reported(chunk["usage"])
        if not (self.why_uncut or self.usage.before_leg) and (ids := prompt_ids_of(chunk)):
            self.progress.take_prompt(ids, self.usage.prompt_tokens if chunk.get("usage") else None)
            self.usage.prompt_tokens = self.progress.prompt_tokens

    def take(self, chunk: Chunk) -> list[Chunk]:
        """Takes a leg's chunk, and returns those that may go to the client now."""
        if running := chunk.pop("usage", None):
            self.usage.reported(running)
        self._make_ours(chunk)
        if not chunk.get("choices"):
            self._usage_chunk = chunk
            return []
        choice = chunk["choices"][0]
        delta = (choice.get("delta") or {}) if self._is_chat else choice
        ids, finish = choice.get("token_ids") or [], choice.get("finish_reason")
        text = self._text_of(delta)
        has_call = self._is_chat and any(map(delta.get, delta.keys() - _PLAIN_FIELDS))
        if self._is_chat and "role" in delta and not (text or has_call or ids or finish):
            return self._hold_role(chunk, choice)

        agrees = self.usage.count(
            choice.get("index", 0), len(ids) or bool(text or has_call), running
        )
        self.is_in_held_call |= has_call and self._holds_calls and not self.why_uncut
        holds = self.is_in_held_call and not finish
        if has_call and not holds:
            self.why_uncut = self.why_uncut or "a tool call has begun"
        elif not agrees or (text and not ids):
            self.why_uncut = self.why_uncut or "the backend did not give every token id"
        if not self.why_uncut:
            self._advance(ids, "" if holds else text, finish)
        self._rewrite_choice(choice)
        if self._wants_running_usage:
            chunk["usage"] = self.usage.so_far(self.progress.reasoning_tokens, with_details=False)
        if holds or not (text or finish or has_call):
            self._held += [chunk] * bool(text or has_call or self.shows_every_token)
            return []

        has_news = not self._stops or self._match_stops(self._stops, choice, delta, text)
        out, self._held = self._held + [chunk] * has_news, []
        if not self.started:
            self._start(chunk)
        track = (
            self._open_choices.discard if choice.get("finish_reason") else self._open_choices.add
        )
        track(choice.get("index", 0))
        if finish := choice.get("finish_reason"):
            self.finish_reasons.append(finish)
        if out and self.finished and not (self._wants_usage or self.stopped_here):
            # It is to have the fingerprint, which comes with the usage that follows at once.
            self._last_chunk = out.pop()
        return out

    def stops_early(self, choice: Chunk) -> bool:
        """Whether a stop string ends in this event, perhaps before the last of its tokens."""
        if not self._stops or len(choice.get("token_ids") or ()) < 2:
            return False
        delta = choice.get("delta") or choice
        return self._stops.would_stop("".join(delta.get(k) or "" for k in ("text", *CHAT_TEXT)))

    @property
    def is_between_plain_tokens(self) -> bool:
        """Whether the next event may skip `take`: in mid-leg, with nothing to rewrite."""
        in_mid_leg = self.started and self._open_choices and self.usage.by_choice.get(0)
        return bool(in_mid_leg and self._is_plain and not (self.why_uncut or self.is_in_held_call))

    def take_blank(self, text: str) -> list[Chunk]:
        """A chunk for text that a new leg's parser dropped, and the first leg's would not have."""
        choice = {"index": 0, "delta": {"content": text}, "logprobs": None, "finish_reason": None}
        chunks = [self.envelope | {"choices": [choice]}]
        self._held += chunks * self._holds_calls
        return [] if self._holds_calls else chunks

    def take_whole(self, body: Chunk) -> None:
        """Makes an answer that came in one piece fit for the client."""
        self._make_ours(body)
        self.finish_reasons = [choice.get("finish_reason") for choice in body["choices"]]
        self.usage.correct_whole(body.get("usage") or {})

    def closing_chunks(self) -> list[Chunk]:
        if not self._wants_usage:
            last, mark = self._last_chunk, self._usage_chunk.get("system_fingerprint")
            return [last | ({"system_fingerprint": mark} if mark else {})] if last else []
        usage = self.usage.final(self.progress.reasoning_tokens, bool(self._usage_chunk))
        return [(self._usage_chunk or self.envelope) | {"choices": [], "usage": usage}]

    def _make_ours(self, chunk: Chunk) -> None:
        chunk["id"] = self.id
        if self.started:
            chunk["created"] = self.envelope["created"]
        if chunk.get("kv_transfer_params"):
            chunk["kv_transfer_params"] = None

    def _text_of(self, delta: Chunk) -> str:
        """The delta's last text. One delta can end the reasoning and begin the content."""
        if self._is_chat:
            if (kind := next(filter(delta.get, _LAST_FIRST), None)) is None:
                return ""
            if self._stops and kind != self._kind and (held := self._stops.flush()):
                delta[self._kind] = held + (delta.get(self._kind) or "")
            self._kind = kind
        return str(delta.get(self._kind) or "")

    def _hold_role(self, chunk: Chunk, choice: Chunk) -> list[Chunk]:
        """It waits for the first token, so that until then the request can start again."""
        if not self.usage.before_leg:
            if not self._wants_ids and chunk.get("prompt_token_ids"):
                chunk["prompt_token_ids"] = None
            if self._opens_with_usage:
                chunk["usage"] = self.usage.so_far(0, with_details=True)
            self._open_choices.add(choice.get("index", 0))
            self._held.append(chunk)
        return []

    def _advance(self, ids: list[int], text: str, finish: str | None) -> None:
        reasoning = self._kind.startswith("reasoning")
        if text:
            kind = "reasoning" if reasoning else "content"
            self.progress.advance(ids, text, kind)
        else:
            self.progress.pending += ids
            if reasoning and finish == "length":
                self.progress.reasoning_tokens += len(self.progress.pending)

    def _rewrite_choice(self, choice: Chunk) -> None:
        if not self._wants_ids and "token_ids" in choice:
            choice["token_ids"] = None
        if choice.get("prompt_token_ids") and (self.usage.before_leg or not self._wants_ids):
            choice["prompt_token_ids"] = None
        if self._characters_before and not self._is_chat and (logprobs := choice.get("logprobs")):
            logprobs["text_offset"] = [self._characters_before + o for o in logprobs["text_offset"]]

    def _match_stops(self, stops: StopMatcher, choice: Chunk, delta: Chunk, text: str) -> bool:
        """Returns whether anything is left in the chunk for the client."""
        text, stop = stops.feed(text, armed=self.usage.completion_tokens > self._min_tokens)
        if stop is not None:
            choice["finish_reason"], choice["stop_reason"] = "stop", stop
            self.stopped_here = True
        elif choice.get("finish_reason"):
            text += stops.flush()
        if text or self._kind in delta:
            delta[self._kind] = text
            if self._is_chat:
                choice["delta"] = delta
        has_text = any(delta.values()) if self._is_chat else text
        return bool(has_text or choice.get("finish_reason") or self.shows_every_token)

    def _start(self, chunk: Chunk) -> None:
        self.started = True
        self.envelope = {key: chunk.get(key) for key in ("id", "object", "created", "model")}
        if self.progress.prompt_ids is None:
            self.why_uncut = self.why_uncut or "the backend did not give the prompt's token ids"


def prompt_ids_of(chunk: Chunk) -> memoryview | None:
    """As JSON. Chat has them in its role chunk, and completions in the first choice."""
    choices = chunk.get("choices") or [{}]
    ids = chunk.get("prompt_token_ids") or choices[0].get("prompt_token_ids")
    if ids is not None and not isinstance(ids, (list, msgspec.Raw)):
        raise TypeError("not a list of token ids")
    if not ids:
        return None
    return memoryview(ids if isinstance(ids, msgspec.Raw) else msgspec.json.encode(ids))
