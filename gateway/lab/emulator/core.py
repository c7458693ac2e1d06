"""Runs the engine model against the wall clock, and moves KV between emulators."""

import asyncio
import logging
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any
from zlib import crc32

import httpx

from gateway.http.client import http_client
from gateway.http.transport import Pool
from gateway.lab.emulator import connectors
from gateway.lab.emulator.choice import Choice
from gateway.lab.emulator.leases import Leases, digest
from gateway.lab.emulator.params import Rejected
from gateway.lab.emulator.response import Response
from gateway.lab.emulator.setup import Setup
from gateway.lab.engine import Engine, Sequence
from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.kv_cache import Offload
from gateway.live.background import Background

SIDE_CHANNEL = "/emulator/lease"
# The call itself has taken this long to arrive.
_SHORTEST_TIMER = 0.001

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    profile: Profile = A100
    chunk_size: int = 2048
    block_size: int = 64
    model: str = "emulated"
    version: str = "0.35.0"
    connector: str | None = "nixl"
    # Data-parallel engines behind the one port, and LoRA adapters' names.
    ranks: int = 1
    adapters: tuple[str, ...] = ()
    # The ranks share a model's experts, so each step lasts as long as the slowest rank's.
    expert_parallel: bool = False
    # vLLM's Rust front end, whose metrics say less, and which cannot continue a chat from ids.
    rust: bool = False
    lease_seconds: float = 30.0
    # Beside a connector it is as under MultiConnector, and without as under --kv-offloading-size.
    offload: Offload | None = None
    setup: Setup = field(default_factory=Setup)
    api_key: str | None = None

    @property
    def max_model_len(self) -> int:
        return min(self.profile.max_model_len, self.profile.kv_tokens - self.block_size)


@dataclass(eq=False)
class Generation:
    response: Response
    # Takes the events that are due, or the error that ends the call.
    deliver: Callable[[list[bytes] | Rejected], None]
    sequences: dict[Choice, "Sequence[tuple[Generation, Choice]]"] = field(default_factory=dict)
    unread_lease: bool = False


Running = Sequence[tuple[Generation, Choice]]


class Core:
    def __init__(self, options: Options, host: str, port: int) -> None:
        self.options = options
        self.engine: Engine[tuple[Generation, Choice]] = Engine(
            options.profile,
            options.chunk_size,
            options.block_size,
            Random(port),
            offload=options.offload,
        )
        self.leases = Leases(host, port, options.lease_seconds)
        self.calls: set[Generation] = set()
        self.dead = self.asleep = False
        # The ranks that take each step together, this one included.
        self.in_step = [self]
        self.violations: Counter[str] = Counter()
        self.prompt_tokens: Counter[str] = Counter()
        self.generated_tokens = self.transfers = self.failed_transfers = self.transferred_bytes = 0
        self.transfer_seconds, self.offload_hits = 0.0, 0
        self._stepping = False
        self._peers: dict[tuple[str, int], tuple[Pool, httpx.AsyncClient]] = {}
        self._background = Background()

    def submit(self, call: Generation) -> None:
        params = call.response.params
        imports = self.options.connector and params.transfer.get("do_remote_prefill")
        whole = all(params.transfer.get(f"remote_{k}") for k in ("host", "port", "request_id"))
        self.calls.add(call)
        smuggled = "kv_transfer_params" in (params.vllm_xargs or {})
        if (imports and not whole) or smuggled or params.transfer.get("wrong_direction"):
            self.violation("bad_transfer_params")
            return self.crash()
        call.unread_lease = bool(imports)
        adapter = params.model if params.model in self.options.adapters else None
        for choice in call.response.choices:
            if choice.detokenizer.leaks_prompt:
                self.violation("ids_end_inside_a_character")
            remote = min(params.transfer.get("remote_num_tokens", 1), len(choice.prompt))
            salt = (params.cache_salt or "") + (adapter or "")
            blocks = _BlockNames(choice, salt, self.options.block_size)
            sequence = Sequence(
                (call, choice), len(choice.prompt), blocks, remote if imports else 0
            )
            call.sequences[choice] = sequence
        tokens = max([sequence.tokens for sequence in call.sequences.values()], default=0)
        seconds = self.options.profile.reach_seconds(tokens)
        if seconds < _SHORTEST_TIMER:
            self._reach_engine(call)
        else:
            asyncio.get_running_loop().call_later(seconds, self._reach_engine, call)

    def _reach_engine(self, call: Generation) -> None:
        self.engine.cache_answers()
        for sequence in call.sequences.values():
            self.engine.add(sequence)
        self._step()

    def cancel(self, call: Generation) -> None:
        self.calls.discard(call)
        while call.sequences:
            self.engine.remove(call.sequences.popitem()[1])
        if call.unread_lease:
            call.unread_lease = False
            self.give_back(call.response.params.transfer)
        self._step()

    def give_back(self, transfer: dict[str, Any]) -> None:
        """Tells a lease's holder that it will not be read."""
        if self.options.connector and transfer.get("do_remote_prefill"):
            self._background.start(self._ask_peer(transfer, None))

    def abort_all(self) -> None:
        for call in list(self.calls):
            for choice in list(call.sequences):
                choice.finish_reason = "abort"
                self._report(call, choice)
            self.cancel(call)

    def set_asleep(self, asleep: bool) -> None:
        """It still takes requests, which wait until it wakes."""
        self.asleep = asleep
        self.abort_all() if asleep else self._step()

    def crash(self) -> None:
        self.dead = True
        for call in list(self.calls):
            self._fail(call, "The server had an error while processing your request.")

    def close(self) -> None:
        self.dead = True
        self._background.cancel()
        for pool, _ in self._peers.values():
            pool.close()

    def violation(self, kind: str) -> None:
        self.violations[kind] += 1
        log.error("VIOLATION %s: real vLLM would corrupt an answer or crash here", kind)

    def _step(self, due: float | None = None) -> None:
        if self._stepping or self.dead or self.asleep:
            return
        seconds = {core: taken for core in self.in_step if (taken := core._begin_step())}
        if seconds:
            loop = asyncio.get_running_loop()
            # Counting from when the last step was due keeps timer delays from slowing the engine.
            end = max(due or loop.time(), loop.time() - 0.005) + max(seconds.values())
            for core in self.in_step:
                core._stepping = True
            loop.call_at(end, self._end_steps, list(seconds), end)

    def _begin_step(self) -> float:
        seconds, imports = self.engine.begin_step()
        for sequence in imports:
            self._background.start((self._load if sequence.loading else self._import)(sequence))
        return seconds

    def _end_steps(self, busy: list["Core"], due: float) -> None:
        for core in busy:
            core._end_step()
        for core in self.in_step:
            core._stepping = False
        self._step(due)

    def _end_step(self) -> None:
        prefilled, decoded, count = self.engine.end_step()
        if not self.dead:
            for sequence in decoded:
                self._generate(sequence, count)
            for sequence in prefilled:
                self._count_prompt(sequence)
                self._generate(sequence, 1)

    def _count_prompt(self, sequence: Running) -> None:
        call, choice = sequence.owner
        if choice.output:
            return  # It was preempted.
        cached, params = sequence.cached or 0, call.response.params
        remote, imports = 0, self.options.connector and params.transfer.get("do_remote_prefill")
        if imports:
            remote = max(
                min(params.transfer["remote_num_tokens"], len(choice.prompt) - 1) - cached, 0
            )
        # An importer reports its exporter's hits as its own.
        theirs = params.transfer.get("remote_prefill_cached_tokens") if imports else None
        call.response.cached_tokens = theirs if isinstance(theirs, int) else cached + remote
        self.prompt_tokens["local_cache_hit"] += cached - sequence.offloaded
        self.prompt_tokens["external_kv_transfer"] += remote + sequence.offloaded
        self.offload_hits += sequence.offloaded
        self.prompt_tokens["local_compute"] += len(choice.prompt) - cached - remote

    def _generate(self, sequence: Running, count: int) -> None:
        call, choice = sequence.owner
        choice.generate(count)
        self.generated_tokens += count
        if choice.finish_reason:
            del call.sequences[choice]
            connector, transfer = self.options.connector or "", call.response.params.transfer
            exports = bool(connector and transfer.get("do_remote_decode"))
            exports &= connectors.keeps_kv(connector, choice.finish_reason)
            exports &= not choice.detokenizer.stop
            self.engine.remove(sequence, keep_kv=exports)
            if exports:
                ids = choice.prompt + choice.output[:-1]
                blocks = -(-len(ids) // self.options.block_size)
                release = partial(self._release, sequence)
                lease = self.leases.grant(ids, blocks, release, transfer.get("lease_name"))
                lease["remote_prefill_cached_tokens"] = call.response.cached_tokens
                call.response.transfer = connectors.to_client(connector, lease)
        self._report(call, choice)

    def _report(self, call: Generation, choice: Choice) -> None:
        if call.response.params.stream:
            call.deliver(call.response.events(choice))
        elif call.response.finished:
            call.deliver([])

    def _release(self, sequence: Running) -> None:
        self.engine.release(sequence)
        self._step()

    async def _load(self, sequence: Running) -> None:
        await asyncio.sleep(self.engine.import_seconds(sequence))
        self.engine.imported(sequence)
        self._step()

    async def _import(self, sequence: Running) -> None:
        call, choice = sequence.owner
        transfer, profile = call.response.params.transfer, self.options.profile
        missing = max(sequence.remote_tokens - sequence.computed, 0)
        await asyncio.sleep(profile.transfer_seconds(missing))
        if choice not in call.sequences:
            return
        call.unread_lease = False
        result = await self._ask_peer(transfer, digest(choice.prompt[: sequence.remote_tokens]))
        if choice not in call.sequences:
            return
        if self.options.version < "0.35":
            on_boundary = sequence.remote_tokens % self.options.block_size == 0
            if result == "expired" or (on_boundary and sequence.remote_tokens < len(choice.prompt)):
                result = "unsafe_before_0.35"
        if transfer.get("remote_engine_id") == self.leases.engine_id:
            result = "own_lease"
        if result == "ok" and connectors.is_producer(self.options.connector):
            # vLLM goes wrong only when a step still writes to the blocks. Here that is always so.
            result = "import_into_a_producer"
        if result in ("expired", "unreachable"):
            self.failed_transfers += 1
            return self._fail(call, "Internal server error")
        if result != "ok":
            self.violation(result)
            choice.model.corrupt()
        self.transfers += 1
        self.transfer_seconds += profile.transfer_seconds(missing)
        self.transferred_bytes += missing * profile.kv_bytes_per_token
        self.engine.imported(sequence)
        self._step()

    async def _ask_peer(self, transfer: dict[str, Any], ids_digest: int | None) -> str:
        try:
            address = str(transfer["remote_host"]), int(transfer["remote_port"])
            if address not in self._peers:
                host = f"[{address[0]}]" if ":" in address[0] else address[0]
                pool = Pool(f"http://{host}:{address[1]}")
                self._peers[address] = pool, http_client(pool, timeout=5)
            body = {"name": transfer["remote_request_id"], "digest": ids_digest}
            response = await self._peers[address][1].post(SIDE_CHANNEL, json=body)
            return str(response.json()["result"])
        except (httpx.HTTPError, KeyError, TypeError, ValueError):
            return "unreachable"

    def _fail(self, call: Generation, message: str) -> None:
        self.cancel(call)
        call.deliver(Rejected(500, message))


class _BlockNames:
    """Each block's name is a hash of the salt and of every token up to its end."""

    def __init__(self, choice: Choice, salt: str, size: int) -> None:
        self._choice, self._size = choice, size
        self._hash = crc32(salt.encode())
        self._names: list[int] = []

    def __call__(self, count: int) -> list[int]:
        names = self._names
        if len(names) < count:
            ids = array("I", self._choice.prompt + self._choice.output)
            for index in range(len(names), min(count, len(ids) // self._size)):
                self._hash = crc32(ids[index * self._size : (index + 1) * self._size], self._hash)
                names.append(self._hash << 24 | index)
        return names[:count]
