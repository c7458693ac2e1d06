"""Reads a request's prompt: its size and its prefix, with work only for what is new in it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from gateway.apis.body import Body
from gateway.prompts.counting import Count, TokenCounter
from gateway.prompts.prefixes import PrefixHashes, hash_prefixes
from gateway.prompts.text import PromptText, added_text, prompt_text
from gateway.prompts.threads import off_the_loop
from gateway.prompts.turns import Sighting


@dataclass(slots=True)
class Prompt:
    # Of a later turn, only the text that it adds.
    text: PromptText
    count: Count
    hashes: PrefixHashes
    sighting: Sighting | None

    def counted(
        self, counter: TokenCounter, tokens: int, is_same_text: bool, answer_tokens: int = 0
    ) -> None:
        """Takes a backend's count. `is_same_text` says that it is of just what we counted."""
        if is_same_text and not self.text.media_parts:
            counter.reported(self.count, tokens)
        if self.sighting:
            turn = self.sighting.turn
            turn.tokens, turn.media_parts, turn.hashes = tokens, self.text.media_parts, self.hashes
            turn.answer_tokens = answer_tokens
            counter.turns.remember(self.sighting)


async def read_prompt(
    body: Body,
    counter: TokenCounter,
    cache: str,
    context: int | None,
    before_asking: Callable[[int], Awaitable[None]],
) -> Prompt:
    sighting = counter.turns.look_up(body, cache)
    if sighting and (earlier := sighting.earlier) and (before := earlier.hashes):
        added, sighting.added = sighting.added, b""
        text = await off_the_loop(lambda: added_text(added, earlier.media_parts), len(added))
        count = await counter.count_turn(earlier, text, cache)
        tokens = min(count.tokens, context or count.tokens)
        hashes = await off_the_loop(
            lambda: before.extended(earlier.tokens, text, tokens), len(added)
        )
    else:
        text = await off_the_loop(lambda: prompt_text(body), body.size)
        count = await counter.count(body, text, cache, before_asking)
        tokens = min(count.tokens, context or count.tokens)
        hashes = await off_the_loop(lambda: hash_prefixes(body, text, tokens, cache), body.size)
    text.pieces = []  # They would otherwise be kept for as long as the request runs.
    return Prompt(text, count, hashes, sighting)
