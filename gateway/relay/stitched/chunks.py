"""Rewrites the legs' chunks as one answer's: one id, one role chunk, and true usage."""

import msgspec

from gateway.apis.form import CHAT_TEXT
from gateway.backends.legs import Json
from gateway.relay.commit_point import CommitPoint
from gateway.relay.request import RelayRequest
from gateway.relay.resume.from_ids import FromIds
from gateway.relay.resume.redo import Redo
from gateway.relay.stitched.stops import StopMatcher
from gateway.relay.stitched.usage import Usage
from gateway.relay.transcript import pieces_of

_LAST_FIRST, _PLAIN_FIELDS = CHAT_TEXT[::-1], frozenset(("role", *CHAT_TEXT))
_COMPARED_FIELDS = _PLAIN_FIELDS | {"tool_calls"}
_CHARACTER_BYTES = 4


class Chunks:
    def __init__(self, request: RelayRequest, commit: CommitPoint, opens_with_usage: bool) -> None:
        body, rules = request.body, request.rules
        self._is_chat, self._holds_calls = body.is_chat, request.holds_tool_calls
        self._is_kept = rules.has_transcript
        self._wants_ids = bool(body.get("return_token_ids"))
        # Logprobs belong to a token whether or not it has text.
        logprobs = body.get("logprobs")
        self._shows_every_token = self._wants_ids or not (logprobs is None or logprobs is False)
        options = body.stream_options
        self._wants_usage = bool(options.get("include_usage")) or not body.streamed
        self._wants_running_usage = self._wants_usage and options.get("continuous_usage_stats")
        self._opens_with_usage = self._wants_running_usage or opens_with_usage
        keep_stop = bool(body.get("include_stop_str_in_output"))
        self._stops = StopMatcher(rules.stops, keep_stop) if rules.stops else None
        self._min_tokens = body.get("min_tokens") or 0
        extras = rules.stops or self._shows_every_token
        self._is_plain = body.streamed and not (extras or self._wants_running_usage)

        self.id = ("chatcmpl-" if body.is_chat else "cmpl-") + request.request_id
        self.commit, self.resume = commit, FromIds(request, commit, self._shows_every_token)
        self.redo, self._grammar = Redo(request, commit, self.resume), rules.grammar
        self.usage = Usage()
        self.envelope: Json = {}
        self.finish_reasons: list[str] = []
        self.stopped_here = False
        self._open_choices: set[int] = set()
        # The delta's field that text last came in.
        self._kind = "content" if body.is_chat else "text"
        self._usage_chunk: Json = {}
        self._characters_before = 0

    def begin_leg(self, fingerprint: object) -> None:
        self.commit.drop_held()
        if not self.commit.is_past_its_cut:
            del self.commit.later_ids[:]  # Those that the check of its cut has dropped.
        self._fingerprint = fingerprint
        self._usage_chunk, self._characters_before = {}, self.commit.characters
        self.usage.begin_leg(len(self.commit.ids))

    def note(self, chunk: Json) -> None:
        """Learns of the prompt from a chunk, whether or not the chunk is used."""
        resume, usage = self.resume, self.usage
        if chunk.get("usage"):
            usage.reported(chunk["usage"])
        if not (resume.why_not or usage.before_leg) and (ids := prompt_ids_of(chunk)):
            resume.take_prompt(ids, usage.prompt_tokens if chunk.get("usage") else None)
            usage.prompt_tokens = resume.prompt_tokens

    def take(self, chunk: Json) -> bool:
        """Adds a leg's chunk to what is held, and returns whether that may go to the client."""
        commit, resume = self.commit, self.resume
        if running := chunk.pop("usage", None):
            self.usage.reported(running)
        self._make_ours(chunk)
        if not chunk.get("choices"):
            self._usage_chunk = chunk
            return False
        choice = chunk["choices"][0]
        delta = (choice.get("delta") or {}) if self._is_chat else choice
        index, ids = choice.get("index", 0), choice.get("token_ids") or []
        pieces = pieces_of(delta)
        text, finish = self._text_of(delta), choice.get("finish_reason")
        has_call = self._is_chat and any(map(delta.get, delta.keys() - _PLAIN_FIELDS))
        if self._is_chat and "role" in delta and not (text or has_call or ids or finish):
            self._hold_role(chunk, index)
            return False

        agrees = self.usage.count(index, len(ids) or bool(text or has_call), running)
        commit.holds_the_rest |= has_call and self._holds_calls and not resume.why_not
        holds = commit.holds_the_rest and not finish
        if has_call and not holds:
            resume.why_not = resume.why_not or "a tool call has begun"
            if any(map(delta.get, delta.keys() - _COMPARED_FIELDS)):
                self.redo.why_not = self.redo.why_not or "its deltas have an unknown field"
        if not agrees or ((text or has_call) and not ids):
            commit.has_every_id = False
            resume.why_not = resume.why_not or "the backend did not give every token id"
        if self._grammar and text and not (holds or self._kind.startswith("reasoning")):
            resume.why_not = resume.why_not or self._grammar
        if not resume.why_not:
            self._advance(ids, "" if holds else text, finish)
        elif holds or not (text or has_call):
            commit.held_ids += ids
        elif self._is_kept:
            commit.go_past_cut(ids, self.usage.completion_tokens)
        if self._is_kept and not holds:
            commit.said.add(pieces)
        self._rewrite_choice(choice)
        if self._wants_running_usage:
            chunk["usage"] = self.usage.so_far(commit.reasoning_tokens, with_details=False)
        # A chunk with no text waits for the next text, so that a cut can drop it.
        if holds or not (text or finish or has_call):
            commit.held += [(chunk, b"")] * bool(text or has_call or self._shows_every_token)
            return False

        if not self._stops or self._match_stops(self._stops, choice, delta, text):
            commit.held.append((chunk, b""))
        if not commit.has_begun:
            self._begin(chunk)
        if finish := choice.get("finish_reason"):
            self.finish_reasons.append(finish)
        self._open_choices.discard(index) if finish else self._open_choices.add(index)
        commit.is_final = not self._open_choices
        if commit.is_final and self._fingerprint and not self._wants_usage:
            chunk["system_fingerprint"] = self._fingerprint
        return True

    def stops_early(self, choice: Json) -> bool:
        """Whether a stop string ends in this event, perhaps before the last of its tokens."""
        if not self._stops or len(choice.get("token_ids") or ()) < 2:
            return False
        delta = choice.get("delta") or choice
        return self._stops.would_stop("".join(delta.get(k) or "" for k in ("text", *CHAT_TEXT)))

    @property
    def is_between_plain_tokens(self) -> bool:
        """Whether the next event may skip `take`: in mid-leg, with nothing to rewrite."""
        is_plain = self._is_plain and not (self.resume.why_not or self.commit.holds_the_rest)
        return bool(is_plain and self.usage.by_choice.get(0))

    def take_whole(self, body: Json) -> None:
        """Makes an answer that came in one piece fit for the client."""
        self._make_ours(body)
        self.finish_reasons += [choice.get("finish_reason") for choice in body["choices"]]
        self.usage.correct_whole(body.get("usage") or {})

    def close(self) -> None:
        commit, reported = self.commit, self._usage_chunk
        if self._wants_usage:
            usage = self.usage.final(commit.reasoning_tokens, bool(reported))
            commit.held.append(((reported or self.envelope) | {"choices": [], "usage": usage}, b""))
            commit.release()

    def _make_ours(self, chunk: Json) -> None:
        chunk["id"] = self.id
        if self.commit.has_begun:
            chunk["created"] = self.envelope["created"]
        if chunk.get("kv_transfer_params"):
            chunk["kv_transfer_params"] = None
        if not self._wants_ids and chunk.get("prompt_token_ids"):
            chunk["prompt_token_ids"] = None

    def _text_of(self, delta: Json) -> str:
        """The delta's last text. One delta can end the reasoning and begin the content."""
        if self._is_chat:
            if (kind := next(filter(delta.get, _LAST_FIRST), None)) is None:
                return ""
            if self._stops and kind != self._kind and (held := self._stops.flush()):
                delta[self._kind] = held + (delta.get(self._kind) or "")
            self._kind = kind
        return str(delta.get(self._kind) or "")

    def _hold_role(self, chunk: Json, index: int) -> None:
        """It waits for the first token, so that until then the request can start again."""
        if not self.usage.before_leg:
            if self._opens_with_usage:
                chunk["usage"] = self.usage.so_far(0, with_details=True)
            self._open_choices.add(index)
            self.commit.held.append((chunk, b""))

    def _advance(self, ids: list[int], text: str, finish: str | None) -> None:
        reasoning = self._kind.startswith("reasoning")
        if text:
            kind = "reasoning" if reasoning else "content"
            self.commit.advance(ids, text, kind)
        else:
            self.commit.held_ids += ids
            # More than a character's worth is a tool call that the parser has not shown yet.
            if reasoning and finish == "length" and len(self.commit.held_ids) <= _CHARACTER_BYTES:
                self.commit.reasoning_tokens += len(self.commit.held_ids)

    def _rewrite_choice(self, choice: Json) -> None:
        if not self._wants_ids and "token_ids" in choice:
            choice["token_ids"] = None
        if choice.get("prompt_token_ids") and (self.usage.before_leg or not self._wants_ids):
            choice["prompt_token_ids"] = None
        if self._characters_before and not self._is_chat and (logprobs := choice.get("logprobs")):
            logprobs["text_offset"] = [self._characters_before + o for o in logprobs["text_offset"]]

    def _match_stops(self, stops: StopMatcher, choice: Json, delta: Json, text: str) -> bool:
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
        return bool(has_text or choice.get("finish_reason") or self._shows_every_token)

    def _begin(self, chunk: Json) -> None:
        self.commit.has_begun, resume = True, self.resume
        self.envelope = {key: chunk.get(key) for key in ("id", "object", "created", "model")}
        if resume.prompt_ids is None:
            resume.why_not = resume.why_not or "the backend did not give the prompt's token ids"


def prompt_ids_of(chunk: Json) -> memoryview | None:
    """As JSON. Chat has them in its role chunk, and completions in the first choice."""
    choices = chunk.get("choices") or [{}]
    ids = chunk.get("prompt_token_ids") or choices[0].get("prompt_token_ids")
    if ids is not None and not isinstance(ids, (list, msgspec.Raw)):
        raise TypeError("not a list of token ids")
    if not ids:
        return None
    return memoryview(ids if isinstance(ids, msgspec.Raw) else msgspec.json.encode(ids))
