"""The stand-in for a language model: the next token, from a hash of all the tokens so far."""

import json
from array import array
from collections import Counter
from hashlib import blake2b
from random import getrandbits
from zlib import crc32

from gateway.lab.emulator.params import Params
from gateway.lab.emulator.setup import Setup
from gateway.lab.emulator.vocabulary import (
    ASSISTANT,
    END_THINK,
    EOS,
    IDS,
    PIECES,
    THINK,
    WORDS,
    encode,
)

# Characters that take several tokens each, by their first.
_CHARACTERS = {encode(character)[0]: encode(character)[1:] for character in "날씨☔🦙"}
_WORD_IDS = [IDS[f" {word}".encode()] for word in WORDS]
_TAG_OPENERS = [IDS[b"<"], IDS[b".<"]]
_BLANK = IDS[b"\n"]
# What brings out a parser's habits.
_AWKWARD = [*_TAG_OPENERS, IDS[b"["], _BLANK]
_CHOICES = [*_WORD_IDS, *[IDS[b"."]] * 4, *[IDS[b","]] * 2, *_CHARACTERS]
_SHORTEST_CHAT = 16
# In a script, it stands for a word that is drawn when its turn comes.
_ANY_WORD, _PLACE = -1, "\x7f"


class Model:
    """What vLLM keeps outside the ids (penalties, limits, a grammar) starts afresh here too.

    It is greedy unless a request sets a temperature. Then, as in vLLM, the same seed gives the same
    token after the same tokens, wherever the leg began.
    """

    def __init__(self, prompt: list[int], params: Params, is_chat: bool, setup: Setup) -> None:
        self.logprob = 0.0
        self.thinking = False
        self._params, self._is_chat, self._reasons = params, is_chat, setup.reasons and is_chat
        self._habit, self._prompt = setup.habit, prompt
        self._samples = bool(params.temperature)
        self.noise = getrandbits(30) if params.seed in (None, -1) else params.seed or 0
        self._tool = None
        if is_chat and params.tools and params.tool_choice != "none":
            self._tool = params.tools[0].get("function", {}).get("name", "tool")
        self._script: list[int] = []
        self._length = self._thought = 0
        start = max(len(prompt) - 3, 0)
        if is_chat and ASSISTANT in prompt:
            start = len(prompt) - prompt[::-1].index(ASSISTANT)
        self._hash = crc32(array("I", prompt[:start]), _seed(setup.weights))
        for token in prompt[start:]:
            self._advance(token)
        self.in_mid_answer = self._length > 0
        self._counts: Counter[int] = Counter()
        self._generated = 0
        self._strict_tools = setup.strict_tools
        self._waits = self._reasons and params.include_reasoning and not setup.grammar_in_reasoning
        # `None` until it applies.
        self._grammar: list[int] | None = None
        self._opens_first = self._reasons and params.include_reasoning

    def corrupt(self) -> None:
        """What reading the wrong KV does."""
        self._hash ^= 0x5A5A5A5A

    def next_token(self) -> int:
        is_reasoning = (self._waits and self.thinking) or (self._opens_first and not self._length)
        if self._grammar is None and not is_reasoning:
            self._grammar = self._grammar_script()
        token = self._grammar.pop(0) if self._grammar else self._choose()
        if token == _ANY_WORD:
            token = _WORD_IDS[self._draw() % len(_WORD_IDS)]
        self._generated += 1
        self._counts[token] += 1
        self.logprob = self._logit(token)
        self._advance(token)
        return token

    def _draw(self) -> int:
        if not self._samples:
            return self._hash
        return int.from_bytes(blake2b(b"%d %d" % (self.noise, self._hash), digest_size=4).digest())

    def _choose(self) -> int:
        params, draw = self._params, self._draw()
        if params.allowed_token_ids:
            return max(params.allowed_token_ids, key=lambda t: self._score(t, self._logit(t)))
        for token, bias in (params.logit_bias or {}).items():
            if bias >= 100 and 0 <= token < len(PIECES):
                return token
        if self._script:
            return self._script[0]
        if self._reasons and not self._length:
            return THINK
        if self.thinking:
            budget = params.thinking_token_budget
            spent = budget is not None and self._thought >= budget
            if spent or (self._length > 4 and draw % 17 == 0):
                return END_THINK
        elif self._may_end() and draw % 41 == 0:
            return EOS
        elif self._tool and self._length > 2 and draw % 11 == 0 and not params.ignore_eos:
            return _TAG_OPENERS[draw // 11 % 2]
        elif self._habit and self._length > 2 and draw % 7 == 0:
            return _AWKWARD[draw // 7 % len(_AWKWARD)]
        if self._reasons and self._length == 1:
            return _WORD_IDS[draw % len(_WORD_IDS)]
        if not (params.frequency_penalty or params.presence_penalty or params.logit_bias):
            return _CHOICES[(draw >> 8) % len(_CHOICES)]
        ranked = [_CHOICES[((draw >> 8) + 7 * rank) % len(_CHOICES)] for rank in range(4)]
        return max(ranked, key=lambda token: self._score(token, 2 - 0.37 * ranked.index(token)))

    def _may_end(self) -> bool:
        long_enough = not self._is_chat or self._length >= _SHORTEST_CHAT
        return (
            long_enough
            and not self._params.ignore_eos
            and self._generated >= self._params.min_tokens
        )

    def _logit(self, token: int) -> float:
        return -(crc32(array("I", [token]), self._hash) % 4000) / 1000

    def _score(self, token: int, logit: float) -> float:
        """In vLLM's order: the bias, then the penalties."""
        params, count = self._params, self._counts[token]
        logit += min(max((params.logit_bias or {}).get(token, 0.0), -100), 100)
        if (scale := params.repetition_penalty or 1) != 1 and (count or token in self._prompt):
            logit = logit / scale if logit > 0 else logit * scale
        logit -= (params.frequency_penalty or 0) * count
        return round(logit - (params.presence_penalty or 0) * (count > 0), 6)

    def _advance(self, token: int) -> None:
        self._hash = crc32(array("I", [token]), self._hash)
        self._length += 1
        self._thought += self.thinking  # vLLM counts the reasoning in the prompt too.
        if self._script and self._script[0] in (token, _ANY_WORD):
            del self._script[0]
        elif token in _CHARACTERS:
            self._script = list(_CHARACTERS[token])
        elif token in _TAG_OPENERS and self._tool and self._hash % 3 == 0:
            self._script = self._tool_call()[1:]
        elif token == _BLANK and self._tool and self._habit and not self.thinking:
            self._script = self._tool_call() * (self._hash % 2)
        elif token in (THINK, END_THINK) and self._is_chat:
            self.thinking = token == THINK

    def _tool_call(self) -> list[int]:
        word = _PLACE * 4 if self._samples else WORDS[self._hash % len(WORDS)]
        call = json.dumps({"name": self._tool, "arguments": {"word": word}}, ensure_ascii=False)
        return _script_of(f"<tool_call>{call}</tool_call>")

    def _has_grammar_for_tools(self) -> bool:
        """It leaves text free until a call begins, but takes the place of a structural tag."""
        params = self._params
        is_strict = any(tool.get("function", {}).get("strict") for tool in params.tools or ())
        has_one = is_strict or self._strict_tools or params.parallel_tool_calls is False
        return bool(self._tool) and has_one

    def _grammar_script(self) -> list[int]:
        params = self._params
        if choices := (params.structured_outputs or {}).get("choice"):
            return [*encode(str(choices[0])), EOS]
        if self._tool and params.tool_choice not in (None, "auto"):
            return self._tool_call()
        if (forced := params.forced_ids()) is not None:
            return [] if self._has_grammar_for_tools() else forced
        if (
            params.structured_outputs
            or (params.response_format or {}).get("type", "text") != "text"
        ):
            words = [WORDS[(self._hash >> shift) % len(WORDS)] for shift in range(0, 24, 4)]
            answer = _PLACE * 6 if self._samples else " ".join(words)
            return _script_of(json.dumps({"answer": answer}, ensure_ascii=False))
        return []


def _script_of(text: str) -> list[int]:
    (place,) = encode(_PLACE)
    return [*(_ANY_WORD if token == place else token for token in encode(text)), EOS]


def _seed(weights: str) -> int:
    return 0 if weights == Setup().weights else crc32(weights.encode())
