"""One seeded run of the whole gateway, in virtual time, while backends and clients misbehave."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import replace

import psutil

from gateway.http.transport import Pool, Receiver
from gateway.lab.hardware.profile import A100
from gateway.lab.processes import free_port
from gateway.scheduling.policies import POLICIES
from tests.support import chaos_requests, world
from tests.support.engines import start_engine
from tests.support.pulling import ordering_pulls
from tests.support.stack import Stack
from tests.support.virtual_time import virtual_time

# After these, a lease can be lost with the answer that named it, and can only expire.
LOSE_LEASES = ("kill", "crash", "hang", "cut", "late_lease", "restart_all")
FAULTS = (*LOSE_LEASES, "abort", "drain", "remove", "policy")
# After these alone, every request must be answered whole.
HARMLESS = {"drain", "remove", "policy", "late_lease"}
OF_ANY_ENGINE = ("kill", "cut", "restart_all", "drain", "remove", "policy")
TAG_NAMES = ("tool_call", "think", "/think")


class Client(Receiver):
    def __init__(self):
        self.done, self.data, self.status, self.broken = asyncio.Event(), b"", 0, False

    def head_came(self, status, content_type):
        self.status, self.streams = status, content_type.startswith(b"text/event-stream")

    def body_came(self, data):
        self.data += data

    def ended(self):
        self.done.set()

    def broke(self, how):
        self.broken = True
        self.done.set()


def began_rightly(seen, right, aborted):
    """On an abort, vLLM's parsers let out half a tag that they held, before anything says why."""
    for got, whole in ((seen.text, right.text), (seen.reasoning, right.reasoning)):
        before, bracket, after = got.rpartition("<")
        is_half_a_tag = aborted and bracket and any(tag.startswith(after) for tag in TAG_NAMES)
        if not whole.startswith(before if is_half_a_tag else got):
            return False
    return True


class Run:
    def __init__(self, seed):
        self.random, self.tally = random.Random(seed), Counter()
        self.engine = self.random.choice([None] * 12 + ["llama.cpp", "sglang", "ollama"])
        kinds = OF_ANY_ENGINE if self.engine else FAULTS
        self.faults = self.random.sample(kinds, self.random.randint(1, 3))
        # The backends that a fault has taken, until they are started again.
        self.taken = set()
        self.aborts = 0
        random.seed(seed)

    async def play(self):
        errors, dice = [], self.random
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        profile = replace(A100, link_gb_per_s=dice.choice([25, 0.5]))
        lease = 0.05 if "late_lease" in self.faults else 30
        self.options = {"profile": profile, "lease_seconds": lease}
        self.options["connector"] = dice.choice(["nixl", "nixl", "nixl-push", None])
        self.setup = world.random_setup(dice)
        # In a rollout, old and new weights have one name, and a restart may change a backend's.
        self.versions = ["emulated", "newer"] if dice.random() < 0.35 else ["emulated"]
        async with Stack() as self.stack:
            timeouts = {"probe_interval": "2s", "between_tokens": "3s", "first_token": "5s"}
            timeouts["keep_alive"] = dice.choice(["15s", "300ms"])
            policy = dice.choice([*POLICIES, "disaggregated"])
            # The gateway asks backends in the order of their names.
            ports = sorted(free_port() for _ in range(3))
            self.fleet = [await self.start_backend(port) for port in ports]
            roles = zip(self.fleet, ("prefill", "prefill", "decode"), strict=True)
            listed = [{"url": backend.url, "role": role} for backend, role in roles]
            classes = {"chat": {"whole_tool_calls": dice.random() < 0.5}}
            await self.stack.start_gateway(
                listed, policy=policy, timeouts=timeouts, classes=classes
            )
            self.pool = Pool(self.stack.url)
            self.stack.enter_context(ordering_pulls(self.choose_pull))
            async with asyncio.timeout(600):
                faults = [
                    self.fault(kind) for kind in self.faults for _ in range(dice.randint(1, 2))
                ]
                await asyncio.gather(*(self.request() for _ in range(8)), *faults)
            living = [] if self.engine else [b.core for b in self.fleet]
            loses = set(self.faults) & {*LOSE_LEASES, "abort", "remove"}
            if loses or self.tally["hung up"]:
                async with asyncio.timeout(60):
                    while any(len(core.leases) for core in living):
                        await asyncio.sleep(2)
            await self.stack.assert_clean()
            self.tally["leases expired"] = (
                0 if "late_lease" in self.faults else sum(c.leases.expired for c in living)
            )
            self.tally["moves"] = self.stack.metric("moves_total")
            self.tally["redos"] = self.stack.metric("moves_total", way="redo")
            self.tally["hand-offs"] = self.stack.metric("handoffs_total")
            self.tally["pulls"] = self.stack.metric("pulls_total", outcome="pulled")
            self.pool.close()
        await asyncio.sleep(2)
        assert not errors

    def choose_pull(self, start):
        """From any backend: one that is down, drained, removed, or the target itself."""
        if self.random.random() < 0.3:
            tokens = round(start.job.prompt_tokens * self.random.uniform(0, 1.5))
            return self.random.choice(self.fleet).name, tokens
        return None

    async def start_backend(self, port):
        weights = self.random.choice(self.versions)
        if not self.engine:
            setup = replace(self.setup, weights=weights)
            return await self.stack.backend(port, setup=setup, **self.options)
        engine = await start_engine(self.stack, self.engine, port)
        engine.seconds_per_token, engine.cards[0]["id"] = 0.03, "m"
        engine.load(weights)
        return engine

    async def request(self):
        dice = self.random
        seed = dice.random()
        case, *_ = cases = [self.case(random.Random(seed), each) for each in self.versions]
        # More than a server reads before it pauses.
        large = "x" * 200_000
        body = case.body | (
            {"metadata" if "messages" in case.path else "user": large}
            if dice.random() < 0.15
            else {}
        )
        patience = dice.expovariate(2) if dice.random() < 0.15 else None
        await asyncio.sleep(dice.uniform(0, 1.5))
        client, aborts = Client(), self.aborts
        exchange = self.pool.request("POST", case.path, json.dumps(body).encode(), client)
        try:
            await asyncio.wait_for(client.done.wait(), patience)
        except TimeoutError:
            self.tally["hung up"] += 1
            return exchange.close()
        assert not client.broken
        data = client.data
        seen = case.read_stream(data) if client.streams else case.read_whole(json.loads(data))
        self.tally["errors" if seen.error else "whole"] += 1
        self.tally["on two sets of weights"] += len(cases) > 1
        rights = [each.right for each in cases]
        if seen.error:
            assert not set(self.faults) <= HARMLESS or client.status == 503, seen.error
            aborted = self.aborts > aborts
            assert any(began_rightly(seen, right, aborted) for right in rights), (seen, rights)
            if self.faults == ["restart_all"] and client.streams and len(cases) == 1:
                assert "cannot go on" in seen.error["message"], seen.error
        else:
            assert any(self.is_right(seen, right) for right in rights), (seen, rights, case.body)

    def case(self, dice, weights):
        if self.engine:
            return chaos_requests.for_other_engine(dice, weights)
        return chaos_requests.for_vllm(dice, replace(self.setup, weights=weights))

    def is_right(self, seen, right):
        if self.engine and not seen.usage and set(self.faults) - HARMLESS:
            right = replace(
                right, usage=None
            )  # Its backend failed between the finish and the usage.
        if seen.usage:  # The gateway's own count of reasoning is tested elsewhere.
            seen = replace(seen, usage=(*seen.usage[:2], right.usage[2]))
        return seen == right

    async def fault(self, kind):
        index, pause = self.random.randrange(3), self.random.uniform(0.1, 6)
        await asyncio.sleep(self.random.uniform(0, 2))
        backend, membership = self.fleet[index], self.stack.gateway.membership
        if index in self.taken or not self.stack.gateway.cluster.named(backend.name):
            return
        match kind:
            case "cut":
                for connection in list(backend.server.server_state.connections):
                    connection.transport.abort()
            case "abort":
                self.aborts += 1
                backend.core.abort_all()
            case "policy":
                self.stack.reconfigure(policy=self.random.choice(list(POLICIES)))
            case "drain" | "remove":
                getattr(membership, kind)(backend.name, wait=self.random.choice([0, 0.01]))
                await asyncio.sleep(pause)
                membership.edits.change(backend.name, drain=None, removed=False)
                membership.apply()
            case "restart_all":
                await self.restart({0, 1, 2} - self.taken, pause)
            case "kill":
                await self.restart({index}, pause * 3)
            case "crash" | "hang":
                self.taken.add(index)
                if kind == "hang":
                    backend.frozen, backend.core.engine.begin_step = True, lambda: (0.0, [])
                else:
                    backend.core.crash()
                await asyncio.sleep(pause * 3)
                await self.restart({index}, 0)

    async def restart(self, indexes, pause):
        self.taken |= indexes
        for index in indexes:
            await self.fleet[index].kill()
        # Loading other weights takes longer than the time between two probes.
        await asyncio.sleep(max(pause, 2.1 * (len(self.versions) > 1)))
        for index in indexes:
            self.fleet[index] = await self.start_backend(self.fleet[index].port)
        self.taken -= indexes


def run_seed(seed):
    """Raises with the seed if a request went wrong, or if anything was left behind."""
    run, process = Run(seed), psutil.Process()
    files = process.num_fds()
    try:
        with virtual_time() as runner:
            runner.run(run.play())
        if process.num_fds() > files:
            left = process.net_connections()
            raise AssertionError(f"connections were left open: {left}")
    except Exception as error:
        raise AssertionError(f"seed {seed}, with {run.faults}: {error!r}") from error
    return run.tally
