"""Makes the tokens. A sequence's KV is its token ids, and its next token is a hash of that KV.

So an answer is the same wherever and however it is computed, and wrong KV gives wrong text.
"""

from dataclasses import dataclass
from operator import mul
from typing import Any

import numpy

_MASK = 2**64 - 1
# An answer that may end does so after this many tokens, on average.
_MEAN_LENGTH = 251


@dataclass
class Sequence:
    tokens: list[int]
    prompt: int
    blocks: list[int]
    # vLLM's sampling parameters.
    params: Any
    computed: int = 0
    digest: int = 0


class Writer:
    def __init__(self, kv, words, longest, acceptance):
        """`kv` has a row for each block. `acceptance` is the chance that a draft token is kept."""
        self._kv, self._words, self._acceptance = kv, words, acceptance
        self._weights = numpy.random.default_rng(0).integers(0, _MASK, longest, numpy.uint64)
        self._weight_list = self._weights.tolist()

    def admit(self, sequence):
        """Reads what the prefix cache or a transfer gave it, and says whether that is right."""
        found = self._kv[sequence.blocks].ravel()[: sequence.computed]
        sequence.digest = int(found @ self._weights[: sequence.computed])
        return found.tolist() == sequence.tokens[: sequence.computed]

    def forward(self, sequence, count, drafts):
        """Computes so many tokens, and returns the new ones: none in the middle of a prompt."""
        self._compute(sequence, count)
        if sequence.computed < len(sequence.tokens):
            return []
        new = [self._sample(sequence)]
        while len(new) <= drafts and (sequence.digest >> 16) % 1000 < self._acceptance * 1000:
            self._compute(sequence, 1)
            new.append(self._sample(sequence))
        return new

    def _compute(self, sequence, count):
        size, at, end = self._kv.shape[1], sequence.computed, sequence.computed + count
        added = sum(map(mul, sequence.tokens[at:end], self._weight_list[at:end]))
        sequence.computed, sequence.digest = end, (sequence.digest + added) & _MASK
        while at < end:
            block, place = divmod(at, size)
            tokens = sequence.tokens[at : min(end, at - place + size)]
            self._kv[sequence.blocks[block], place : place + len(tokens)] = tokens
            at += len(tokens)

    def _sample(self, sequence):
        params, draw = sequence.params, sequence.digest >> 32
        may_end = len(sequence.tokens) - sequence.prompt >= params.min_tokens
        if params.allowed_token_ids:
            biases = params.logit_bias or {}
            token = max(params.allowed_token_ids, key=lambda allowed: biases.get(allowed, 0))
        elif may_end and params.eos_token_id is not None and draw % _MEAN_LENGTH == 0:
            token = params.eos_token_id
        else:
            token = self._words[draw % len(self._words)]
        sequence.tokens.append(token)
        return token
