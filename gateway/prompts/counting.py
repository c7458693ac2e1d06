"""Sizes a prompt by the best means to hand. It never fails a request, and never blocks the loop."""

import logging
import re
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TypeVar

import msgspec

from gateway.apis.body import Body
from gateway.prompts.text import PromptText
from gateway.prompts.threads import off_the_loop
from gateway.prompts.tokenizer import ModelTokenizer
from gateway.prompts.turns import Conversation, Turns

# Longer text is tokenized in a thread; text longer still is only estimated, by its bytes.
INLINE_BYTES, LARGEST_BYTES = 16_000, 8_000_000
# A second HTTP call is worth its time only for a prompt of about this many tokens.
ASK_BACKEND_OVER = 1000
MOST_BACKEND_CALLS = 8
# After a call has failed, none is made for a prompt of about that size for this long, doubling.
FIRST_REST, LONGEST_REST = 30.0, 600.0
_TOKENS_PER_MESSAGE = 4
_DISAGREEMENTS = 3
_FEWEST_EVENTS, _MOST_PER_EVENT = 8, 8.0
_TOKENIZE_FIELDS = (
    *("model", "prompt", "messages", "tools", "add_special_tokens", "add_generation_prompt"),
    *("continue_final_message", "chat_template", "chat_template_kwargs"),
    *("documents", "reasoning_effort"),
)

Result = TypeVar("Result")
log = logging.getLogger(__name__)


@dataclass(slots=True)
class Count:
    tokens: int
    # ids, tokenizer, backend, text (the tokenizer, with no template), tiktoken, bytes; or turn
    # (the backend's count of the turn before, and ours of the rest)
    method: str
    uncorrected: float = 0.0


class TokenCounter:
    """One model's counter. Every answer reports the true count, which corrects it for free."""

    def __init__(self, ask_backend: Callable[[bytes], Awaitable[int | None]]) -> None:
        self.turns = Turns()
        # What an event of a forwarded stream holds on average, which only its end shows.
        self.tokens_per_event = 1.0
        self._ask_backend = ask_backend
        self._tokenizer: ModelTokenizer | None = None
        self._tiktoken: Callable[[str], list[int]] | None = None
        self._corrections = {"text": 1.0, "tiktoken": 1.0, "bytes": 1.0}
        self._disagreements = 0
        self._backend_calls = 0
        # By the power of two of a prompt's size: when its rest ends, and how long that was.
        self._rests: dict[int, tuple[float, float]] = {}

    def load_in_background(self, source: str) -> threading.Thread:
        def load_tiktoken() -> Callable[[str], list[int]]:
            import tiktoken

            return tiktoken.get_encoding("o200k_base").encode_ordinary

        def loaded(tokenizer: ModelTokenizer | None) -> None:
            self._tokenizer = tokenizer
            if tokenizer:
                log.info("Counting prompts with the tokenizer of %r", source)
            else:
                log.info("No tokenizer for %r: using the backends' /tokenize and estimates", source)
                self._tiktoken = _or_none(load_tiktoken)

        return load_tokenizer(source, loaded)

    async def count(
        self,
        body: Body,
        text: PromptText,
        cache: str = "",
        before_asking: Callable[[int], Awaitable[None]] | None = None,
    ) -> Count:
        """Requests of one `cache` may reuse each other's counts, which shows in their timing.

        `before_asking` is given an estimate before a backend is put to any work, and may raise.
        """
        if text.ids is not None:
            return Count(max(len(text.ids), 1), "ids")
        size, tokenizer, tiktoken = text.size, self._tokenizer, self._tiktoken
        overhead = _TOKENS_PER_MESSAGE * len(text.pieces)
        estimate = self._estimate("bytes", size / 4 + overhead, text)
        if size > LARGEST_BYTES:
            return estimate
        # Many messages with little text take time too.
        size = max(size, body.size // 4)
        if text.media_parts or not body.api.has_choices:
            # Only the backend can render these, and it would fetch their media to do so.
            tokens = tokenizer and await _run(
                lambda: tokenizer.count_text(text.pieces, cache), size
            )
            return self._estimate("text", tokens + overhead, text) if tokens else estimate
        own_count = await _run(lambda: tokenizer.count(body, cache), size) if tokenizer else None
        if own_count and self._disagreements < _DISAGREEMENTS:
            return Count(own_count, "tokenizer")
        if estimate.tokens > ASK_BACKEND_OVER and self._may_ask(text):
            if before_asking:
                await before_asking(estimate.tokens)
            if tokens := await self._by_backend(body, text):
                self.reported(estimate, tokens)
                if own_count:
                    self._compare(own_count, tokens)  # It can win our trust back.
                return Count(tokens, "backend")
        joined = b"\n".join(text.pieces) if tiktoken else b""
        if tiktoken and (tokens := await _run(lambda: len(tiktoken(joined.decode())), size)):
            return self._estimate("tiktoken", tokens + overhead, text)
        return estimate

    async def count_turn(self, earlier: Conversation, added: PromptText, cache: str) -> Count:
        size, tokenizer, tokens = added.size, self._tokenizer, None
        if tokenizer and size <= LARGEST_BYTES:
            tokens = await _run(lambda: tokenizer.count_text(added.pieces, cache), size)
        overhead = _TOKENS_PER_MESSAGE * len(added.pieces)
        rest = self._estimate("text" if tokens else "bytes", (tokens or size / 4) + overhead, added)
        # The scheduler takes the last answer to be cached, so its reasoning is not priced.
        reasoning = min(added.reasoning_size // 4, earlier.answer_tokens)
        return Count(earlier.tokens + rest.tokens + reasoning, "turn")

    def saw_stream(self, events: int, tokens: int) -> None:
        if events >= _FEWEST_EVENTS:
            # The token that ends an answer is in no event.
            ratio = min(max((tokens - 1) / events, 1.0), _MOST_PER_EVENT)
            self.tokens_per_event += (ratio - self.tokens_per_event) * 0.3

    def reported(self, count: Count, tokens: int) -> None:
        if count.method == "tokenizer":
            self._compare(count.tokens, tokens)
        elif count.uncorrected:
            # Long prompts teach more: in a short one the template outweighs the text.
            weight = min(tokens / 2000, 0.3)
            ratio = min(max(tokens / count.uncorrected, 0.2), 5.0)
            self._corrections[count.method] += weight * (ratio - self._corrections[count.method])

    def _compare(self, ours: int, theirs: int) -> None:
        agrees = abs(ours - theirs) <= 4 + 0.02 * theirs
        self._disagreements = 0 if agrees else self._disagreements + 1
        if self._disagreements == _DISAGREEMENTS:
            log.warning("The tokenizer disagrees with the backends' counts; using theirs")

    def _estimate(self, method: str, uncorrected: float, text: PromptText) -> Count:
        tokens = round(uncorrected * self._corrections[method])
        tokens += text.media_tokens
        return Count(max(tokens, 1), method, 0.0 if text.media_parts else uncorrected)

    def _may_ask(self, text: PromptText) -> bool:
        until, _ = self._rests.get(text.size.bit_length(), (0.0, 0.0))
        is_busy = self._backend_calls >= MOST_BACKEND_CALLS
        return text.prompts == 1 and not is_busy and until <= monotonic()

    async def _by_backend(self, body: Body, text: PromptText) -> int | None:
        self._backend_calls += 1
        try:
            tokens = await self._ask_backend(tokenize_body(body))
        finally:
            self._backend_calls -= 1
        scale, now = text.size.bit_length(), monotonic()
        until, rest = self._rests.get(scale, (0.0, 0.0))
        if tokens:
            self._rests.pop(scale, None)
        elif until <= now:
            rest = min(max(2 * rest, FIRST_REST), LONGEST_REST)
            self._rests[scale] = now + rest, rest
        return tokens


def tokenize_body(body: Body) -> bytes:
    """What asks a backend's /tokenize for this request's prompt."""
    return msgspec.json.encode({k: v for k, v in body.fields.items() if k in _TOKENIZE_FIELDS})


def load_tokenizer(source: str, then: Callable[[ModelTokenizer | None], None]) -> threading.Thread:
    """Tried once. A daemon thread, so that a download that hangs cannot hold up shutdown."""

    def load() -> ModelTokenizer | None:
        named = re.fullmatch(r"[\w.-]+/[\w.-]+", source) or Path(source).is_dir()
        return ModelTokenizer(source) if source and named else None

    thread = threading.Thread(target=lambda: _or_none(lambda: then(_or_none(load))), daemon=True)
    thread.start()
    return thread


async def _run(count: Callable[[], int | None], size: int) -> int | None:
    return await off_the_loop(lambda: _or_none(count), size, INLINE_BYTES)


def _or_none(action: Callable[[], Result]) -> Result | None:
    try:
        return action()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # A panic in a Rust tokenizer is not an Exception.
        return None
