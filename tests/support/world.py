"""A life cycle's whole world in memory: emulated backends, a client, and a scheduler that dices."""

import asyncio
import json
from collections import deque
from contextlib import closing
from functools import cache

from gateway.apis import CHAT, COMPLETIONS
from gateway.apis.body import Body
from gateway.apis.form import Form
from gateway.backends.continuation import probe_continuation
from gateway.backends.dialects.vllm import Vllm
from gateway.backends.legs import Leg, Purpose, Reply
from gateway.errors import Refusal
from gateway.http.client import http_client
from gateway.http.transport import Break, Pool
from gateway.lab.emulator import vocabulary
from gateway.lab.emulator.params import Rejected, parse
from gateway.lab.emulator.response import Response, event
from gateway.lab.emulator.setup import Habit, Setup
from gateway.prompts.seams import seam_rules
from gateway.prompts.text import prompt_text
from gateway.relay import commands, events
from gateway.relay.lifecycle import Lifecycle
from gateway.relay.reader import LegReader
from gateway.relay.request import RelayRequest
from gateway.relay.states import State
from gateway.relay.stitched.answer import StitchedAnswer
from tests.support import answers
from tests.support.stack import Stack
from tests.support.transcript import facts_of

BACKENDS = ("a", "b", "c")
MAX_MODEL_LEN = 400
PLAIN = Setup()
SETUPS = (
    *[Setup(reasons=True)] * 5,
    *(Setup(habit.endswith("reasoning"), habit) for habit in Habit),
    *(Setup(token_limit=25), Setup(token_limit=25, caps=True), Setup(frequency_penalty=0.6)),
    *(Setup(presence_penalty=1.0), Setup(repetition_penalty=1.05)),
    *(Setup(reasons=True, grammar_in_reasoning=True), Setup(strict_tools=True)),
)
FAULTS = ("lost", "closed", "error_event", "abort", "garbage")


def random_setup(random):
    return random.choice(SETUPS) if random.random() < 0.7 else PLAIN


def respond(data, is_chat, setup, number=0):
    envelope = {"id": f"leg{number}", "created": number, "model": "m", "system_fingerprint": "f"}
    return Response(parse(data), is_chat, envelope, MAX_MODEL_LEN, setup)


def direct(body, setup=PLAIN):
    """What a backend gives when it is called with no gateway."""
    try:
        response = respond(json.dumps(body).encode(), "messages" in body, setup)
    except Rejected as rejected:
        return answers.Seen(error=rejected.body["error"])
    choice, stream = response.choices[0], b""
    while not response.finished:
        choice.generate(1)
        stream += b"".join(response.events(choice)) if body.get("stream") else b""
    return answers.from_stream(stream) if stream else answers.from_whole(response.whole())


@cache
def probed(setup):
    """What the gateway's own probes make of an emulator that is set up so."""

    async def probe():
        async with Stack() as stack:
            backend = await stack.backend(setup=setup)
            with closing(Pool(backend.url)) as pool:
                return await probe_continuation(http_client(pool, 60), "emulated")

    return asyncio.run(probe())


class World:
    def __init__(self, body, random, setup=PLAIN, tokens_per_step=1, holds_calls=False):
        self.random, self.setup, self.tokens_per_step = random, setup, tokens_per_step
        self.is_chat = "messages" in body
        parsed = Body(CHAT if self.is_chat else COMPLETIONS, json.dumps(body).encode())
        server = probed(setup)
        self.rules = seam_rules(parsed, prompt_text(parsed), server, None, tokens_per_step > 1)
        request = RelayRequest(
            parsed, self.rules, "r", "m", MAX_MODEL_LEN, 7, Vllm(), word=server.word
        )
        request.holds_tool_calls = holds_calls
        self.life = Lifecycle(StitchedAnswer(request, Form(), facts_of), facts_of)
        self.question, self.is_moving = None, False
        self.legs, self.leases = [], {}
        self.stream, self.ending = b"", None
        self.cuts = self.generated = 0
        self.redos = set()
        self.reader = self.response = self.backend = None
        self.wire, self.answers_due = deque(), deque()

    # Driving

    def start(self, hand_off=False):
        backend = self.random.choice(BACKENDS)
        self.feed(events.Started(backend, hand_off and not self.rules.why_pinned))

    def step(self):
        """Answers a pending call, or lets the leg's next bytes arrive."""
        if self.answers_due and (not self.reader or self.random.random() < 0.5):
            return self.answers_due.popleft()()
        if not self.wire:
            self._generate()
        if self.wire:
            self.wire.popleft()()

    def move(self, with_kv):
        if self.life.state is State.RUNNING and not (self.rules.why_uncut or self.is_moving):
            self.is_moving = True
            target = self.random.choice([b for b in BACKENDS if b != self.backend])
            self.feed(events.MoveOrdered(target, with_kv))

    def evict(self):
        if self.life.state is State.RUNNING and not self.leases:
            self.feed(events.Evicted())

    def fail(self, kind):
        reader, response = self.reader, self.response
        if reader is None or response is None or (response.transfer and self.wire):
            return  # A lease whose parameters never arrive can only expire.
        self.wire.clear()
        self.response = None
        if kind == "lost" or not response.params.stream:
            reader.broke(Break.LOST)
        elif kind == "closed":
            reader.ended()
        elif kind == "garbage":
            reader.body_came(b'\n\ndata: {"choices": 7}\n\n')
        elif kind == "abort":
            reader.body_came(b"\n\n" + event({"choices": [{"index": 0, "finish_reason": "abort"}]}))
        else:
            reader.body_came(b"\n\n" + event(Rejected(500, "died at 10.0.0.1").body))

    def finish(self):
        while not self.ending:
            self.step()
        body, refusal = self.ending
        if refusal and not self.stream:
            return answers.Seen(error=refusal.body()["error"])
        if body:
            return answers.from_whole(json.loads(body))
        return answers.from_stream(self.stream + (event(refusal.body()) if refusal else b""))

    def _generate(self):
        response, reader = self.response, self.reader
        if response is None or response.finished:
            return
        choice = response.choices[0]
        choice.generate(self.random.randint(1, self.tokens_per_step) if choice.output else 1)
        if choice.finish_reason and response.params.transfer.get("do_remote_decode"):
            name = f"lease{len(self.legs)}"
            self.leases[name] = self.backend, choice.prompt
            response.transfer = {"remote_request_id": name, "remote_num_tokens": len(choice.prompt)}
            response.transfer |= dict.fromkeys(
                ("remote_host", "remote_port", "remote_engine_id"), 1
            )
            response.transfer |= {"remote_block_ids": [[1]], "do_remote_prefill": True}
        if response.params.stream:
            data = b"".join(response.events(choice))
        else:
            data = (
                json.dumps(response.whole()).encode() * response.finished
                if response.finished
                else b""
            )
        split = self.random.choice([0, self.random.randint(0, len(data))])
        pieces = filter(None, (data[:split], data[split:]))
        self.wire += [lambda piece=piece: reader.body_came(piece) for piece in pieces]
        if response.finished:
            self.wire.append(reader.ended)

    # The life cycle's commands

    def feed(self, event):
        for command in self.life.handle(event):
            assert not self.ending
            self.carry_out(command)
        if self.reader:
            self.reader.offer(self.life.shortcut())

    def carry_out(self, command):
        match command:
            case Leg(Purpose.ANSWER | Purpose.EXPORT):
                self.open_leg(command)
            case commands.CloseLeg():
                self.reader.closed, self.reader.shortcut, self.is_moving = True, None, False
                self.reader = self.response = self.question = None
                self.wire.clear()
            case commands.FreeLease(lease):
                self.leases.pop(lease.params["remote_request_id"], None)
            case Leg():
                self.later(lambda: self.feed(events.Replied(Reply(200, self.reply(command)))))
            case commands.CheckWeights():
                self.later(lambda: self.feed(events.WeightsChecked(True)))
            case commands.Retry(Refusal() as refusal):
                self.later(lambda: self.feed(events.GaveUp(refusal)))
            case commands.Retry(_, kept):
                self.cuts, self.generated = self.cuts + bool(kept), kept
                self.later(self.start)
            case commands.Send(data):
                self.stream += data
            case commands.End(body, refusal):
                self.ending, self.question = (body, refusal), None
            case commands.CountTokens(count):
                self.generated += count
            case commands.Repeated(is_forced):
                self.redos.add("forced" if is_forced else "replayed")
            case commands.Rewind(kept):
                self.generated = kept
            case commands.ChooseDecoder():
                self.later(lambda: self.feed(events.Landed(self.random.choice(BACKENDS))))
            case commands.EndMove(None):
                self.is_moving = False
            case commands.EndMove(kept):
                self.cuts, self.generated = self.cuts + 1, kept

    def later(self, answer):
        self.question = answer
        self.answers_due.append(lambda: answer() if self.question is answer else None)

    def reply(self, leg):
        if leg.path == "/detokenize":
            return json.dumps({"prompt": vocabulary.decode(json.loads(leg.body)["tokens"])})
        try:
            response = respond(leg.body, "chat" in leg.path, self.setup)
        except Rejected as rejected:
            return event(rejected.body)
        response.choices[0].generate(1)
        return b"".join(response.events(response.choices[0]))

    def open_leg(self, leg):
        assert self.reader is None, "two legs at once"
        assert len(self.legs) < 500, "it never ends"
        self.legs.append(json.loads(leg.body))
        self.backend = leg.backend
        self.reader = reader = LegReader(self.feed, leg.streamed, 10**6)
        reader.count_token = lambda now: self.carry_out(commands.CountTokens(1))
        reader.write = reader.write_token = lambda event: self.carry_out(commands.Send(event))
        try:
            self.response = respond(leg.body, self.is_chat, self.setup, len(self.legs))
        except Rejected as rejected:
            reader.head_came(rejected.status, b"application/json")
            data = json.dumps(rejected.body).encode()
            self.wire += [lambda: reader.body_came(data), reader.ended]
            return
        choice, transfer = self.response.choices[0], self.response.params.transfer
        assert not choice.detokenizer.leaks_prompt, "ids that end inside a character"
        if transfer.get("do_remote_prefill"):
            source, ids = self.leases[transfer["remote_request_id"]]
            assert source != leg.backend and choice.prompt[: len(ids)] == ids
            sent = [
                each.get("kv_transfer_params", {}).get("remote_request_id") for each in self.legs
            ]
            assert sent.count(transfer["remote_request_id"]) == 1, "a lease was claimed twice"
            self.wire.append(lambda: self.leases.pop(transfer["remote_request_id"]))
        reader.head_came(200, b"text/event-stream" if leg.streamed else b"application/json")
