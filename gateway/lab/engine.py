"""A model of vLLM's scheduler: continuous batching, chunked prefill, preemption and KV imports.

It has no clock. `begin_step` says how long a step takes, and the caller comes back with
`end_step` that much later: in virtual time in the simulator, and in real time in the emulator.

vLLM plans each step while the one before it runs. So a sequence that arrives in one step is too
late for the next as well, unless that one would have been empty.
"""

from collections import deque
from collections.abc import Callable
from random import Random
from typing import Generic, TypeVar

from gateway.lab.hardware.profile import Profile
from gateway.lab.kv_cache import KvCache, Offload, OffloadTier

Owner = TypeVar("Owner")


class Sequence(Generic[Owner]):
    def __init__(
        self, owner: Owner, tokens: int, blocks: Callable[[int], list[int]], remote_tokens: int = 0
    ) -> None:
        """`blocks(n)` names its first n full blocks; `remote_tokens` come from another engine."""
        self.owner = owner
        # The prompt and everything generated so far.
        self.tokens = self.prompt = tokens
        self.blocks = blocks
        self.remote_tokens = remote_tokens
        # The tokens that its first prefill found, and those of them that the offload tier had.
        self.cached: int | None = None
        self.offloaded = 0
        # While it imports from the offload tier rather than from another engine: up to where.
        self.loading = 0
        self.computed = 0
        self.held = 0
        self.shared: list[int] = []


class Engine(Generic[Owner]):
    def __init__(
        self,
        profile: Profile,
        chunk_size: int,
        block_size: int,
        random: Random,
        imports_first: bool = False,
        offload: Offload | None = None,
    ) -> None:
        """`imports_first` lets imports pass running prefills, which stock vLLM does not."""
        self.profile = profile
        self.chunk_size = chunk_size
        self.cache = KvCache(profile.kv_tokens, block_size)
        self.tier = OffloadTier(offload, block_size) if offload else None
        # Those that came after the next step was planned.
        self.arriving: list[Sequence[Owner]] = []
        self.waiting: deque[Sequence[Owner]] = deque()
        self.prefilling: list[Sequence[Owner]] = []
        self.decoding: dict[Sequence[Owner], None] = {}
        self.importing: dict[Sequence[Owner], None] = {}
        self.preemptions = 0
        self._random = random
        self._imports_first = imports_first
        self._decode_context = 0
        self._plans_anew = False
        self._chunks: dict[Sequence[Owner], int] = {}
        # The last sequence that had no room, `cache.changes` then, and the tokens that it needed.
        self._blocked: tuple[Sequence[Owner] | None, int, int] = None, 0, 0

    def add(self, sequence: Sequence[Owner]) -> None:
        self.arriving.append(sequence)

    def cache_answers(self) -> None:
        """Lets a new prompt find the answers that are still running, as in vLLM.

        No simulated prompt goes on from one of those, so only the emulator spends time on this.
        """
        for sequence in self.decoding:
            sequence.computed = sequence.tokens - 1
            self._share_computed(sequence)

    def import_seconds(self, sequence: Sequence[Owner]) -> float:
        if self.tier and sequence.loading:
            size = (sequence.loading - sequence.computed) * self.profile.kv_bytes_per_token
            return size / (self.tier.gb_per_s * 1e9)
        return self.profile.transfer_seconds(max(sequence.remote_tokens - sequence.computed, 0))

    def imported(self, sequence: Sequence[Owner]) -> None:
        if sequence in self.importing:
            del self.importing[sequence]
            arrived = min(sequence.loading or sequence.remote_tokens, sequence.tokens - 1)
            sequence.computed = max(sequence.computed, arrived)
            sequence.remote_tokens = sequence.loading = 0
            self.waiting.appendleft(sequence)

    def remove(self, sequence: Sequence[Owner], keep_kv: bool = False) -> None:
        """Ends a sequence at any stage. With `keep_kv` its blocks stay until `release`."""
        if sequence in self.decoding:
            del self.decoding[sequence]
            self._decode_context -= sequence.tokens
            sequence.held, sequence.computed = sequence.tokens, sequence.tokens - 1
        elif sequence in self.prefilling:
            self.prefilling.remove(sequence)
            self._chunks.pop(sequence, None)
        elif sequence in self.importing:
            del self.importing[sequence]
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.arriving:
            self.arriving.remove(sequence)
        self._share_computed(sequence)
        if not keep_kv:
            self.release(sequence)

    def release(self, sequence: Sequence[Owner]) -> None:
        if self.tier:
            self.tier.store(sequence.shared[: sequence.prompt // self.cache.block_size])
        self.cache.release(sequence.shared, sequence.held)
        sequence.shared, sequence.held, sequence.computed = [], 0, 0

    def begin_step(self) -> tuple[float, list[Sequence[Owner]]]:
        """Returns the step's seconds (0 if there is nothing to run) and the imports it starts."""
        seconds, imports = self._plan_step()
        self._plans_anew = bool(self.arriving)
        if self.arriving:
            for sequence in self.arriving:
                if sequence.remote_tokens and self._imports_first:
                    self._jump_queue(sequence)
                else:
                    self.waiting.append(sequence)
            self.arriving.clear()
            if not seconds:
                seconds, more = self._plan_step()
                imports += more
        return seconds, imports

    def _plan_step(self) -> tuple[float, list[Sequence[Owner]]]:
        cache, profile = self.cache, self.profile
        preemptions = self.preemptions
        while cache.used + len(self.decoding) > cache.capacity and self.decoding:
            self._preempt(self.prefilling[-1] if self.prefilling else next(reversed(self.decoding)))
        decode_tokens = len(self.decoding) * (1 + profile.draft_tokens)
        budget = self.chunk_size - decode_tokens
        imports: list[Sequence[Owner]] = []
        if self._imports_first:
            while self.waiting and (self.waiting[0].remote_tokens or self.waiting[0].held):
                if not self._admit(imports, front=True):
                    break
        for sequence in self.prefilling:
            budget = self._take_chunk(sequence, budget)
        while budget > 0 and self.waiting and self.preemptions == preemptions:
            sequence = self.waiting[0]
            if not self._admit(imports):
                break
            if sequence not in self.importing:
                budget = self._take_chunk(sequence, budget)
        if not self._chunks and not self.decoding:
            return 0.0, imports
        attention = sum([n * (s.computed + n / 2) for s, n in self._chunks.items()])
        seconds = profile.step_seconds(
            tokens=decode_tokens + sum(self._chunks.values()),
            sequences=len(self.decoding) + len(self._chunks),
            prefill_attention=attention,
            decode_context=self._decode_context,
        )
        return seconds * max(self._random.gauss(1.0, profile.jitter), 0.5), imports

    def like_steps(self) -> int:
        """How many steps, from the one begun, only decode, unless a sequence comes or goes."""
        if self._chunks or self._plans_anew or self.profile.draft_tokens or not self.decoding:
            return 1
        return (self.cache.capacity - self.cache.used) // len(self.decoding)

    def decode(self, count: int) -> list[Sequence[Owner]]:
        """Gives every decoding sequence that many tokens."""
        decoded = list(self.decoding)
        for sequence in decoded:
            sequence.tokens += count
        self.cache.used += count * len(decoded)
        self._decode_context += count * len(decoded)
        return decoded

    def end_step(self) -> tuple[list[Sequence[Owner]], list[Sequence[Owner]], int]:
        """Returns the sequences whose prefill ended, those that decoded, and the tokens of each.

        Each of the first has one token more. The counts are already in `Sequence.tokens`.
        """
        count = 1
        if self.profile.draft_tokens:
            for _ in range(self.profile.draft_tokens):
                if self._random.random() >= self.profile.draft_acceptance:
                    break
                count += 1
        decoded = self.decode(count)
        prefilled: list[Sequence[Owner]] = []
        for sequence, chunk in self._chunks.items():
            sequence.computed += chunk
            self._share_computed(sequence)
            if sequence.computed == sequence.tokens:
                self.prefilling.remove(sequence)
                sequence.tokens += 1
                self.cache.used += 1
                self._decode_context += sequence.tokens
                self.decoding[sequence] = None
                prefilled.append(sequence)
        self._chunks.clear()
        return prefilled, decoded, count

    def _take_chunk(self, sequence: Sequence[Owner], budget: int) -> int:
        chunk = min(sequence.tokens - sequence.computed, budget)
        if chunk <= 0:
            return budget
        self._chunks[sequence] = chunk
        return budget - chunk

    def _admit(self, imports: list[Sequence[Owner]], front: bool = False) -> bool:
        """Admits the first waiting sequence, if there is KV for its whole prompt."""
        sequence = self.waiting[0]
        if len(self.decoding) + len(self.prefilling) >= self.profile.max_sequences:
            return False
        if not (sequence.held or self._allocate(sequence)):
            return False
        self.waiting.popleft()
        if sequence.remote_tokens or sequence.loading:
            self.importing[sequence] = None
            imports.append(sequence)
        else:
            self.prefilling.insert(0 if front else len(self.prefilling), sequence)
        return True

    def _allocate(self, sequence: Sequence[Owner]) -> bool:
        cache, size = self.cache, self.cache.block_size
        room = cache.capacity - cache.used - len(self.decoding)
        blocked, changes, needed = self._blocked
        if blocked is sequence and changes == cache.changes and needed > room:
            cache.evict()
            return False  # Looking a long prompt up again in every step would be slow.
        blocks = sequence.blocks((sequence.tokens - 1) // size)
        hits, held = cache.lookup(blocks)
        if (needed := sequence.tokens - held * size) > room:
            self._blocked = sequence, cache.changes, needed
            return False
        cache.used += sequence.tokens
        sequence.held, sequence.shared = sequence.tokens, blocks[:hits]
        cache.share(sequence.shared)
        sequence.computed, found = hits * size, hits
        if self.tier and not sequence.remote_tokens:
            found = self.tier.lookup(blocks, hits)
            self.tier.store(blocks[:found])
        sequence.loading = found * size if found > hits else 0
        if sequence.cached is None:
            sequence.cached, sequence.offloaded = found * size, (found - hits) * size
        return True

    def _share_computed(self, sequence: Sequence[Owner]) -> None:
        full = sequence.computed // self.cache.block_size
        if full > len(sequence.shared):
            fresh = sequence.blocks(full)[len(sequence.shared) :]
            self.cache.share(fresh)
            sequence.shared += fresh

    def _preempt(self, sequence: Sequence[Owner]) -> None:
        self.preemptions += 1
        self.remove(sequence)
        self._jump_queue(sequence)

    def _jump_queue(self, sequence: Sequence[Owner]) -> None:
        # Behind imports that have landed: they hold KV, and must run for it to be freed.
        landed = sum(1 for s in self.waiting if s.held)
        self.waiting.insert(landed, sequence)
