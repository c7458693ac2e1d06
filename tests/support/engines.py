"""Other engines' servers, as their own sources give the protocol, around the emulator's model."""

import asyncio
import json
from collections import Counter
from functools import partial
from itertools import accumulate
from math import inf

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from gateway.lab.emulator import vocabulary
from tests.support.stack import Served

# Each engine's model card, and what its own routes answer.
ENGINES = {
    "sglang": (
        {"owned_by": "sglang", "max_model_len": 4096},
        {"/server_info": {"version": "1.0.1", "max_running_requests": 48, "dp_size": 1}},
    ),
    "llama.cpp": (
        {"owned_by": "llamacpp"},
        {"/health": {"status": "ok"}, "/props": {"total_slots": 2, "build_info": "b9222"}},
    ),
    "ollama": ({"id": "m:latest", "owned_by": "library"}, {"/api/version": {"version": "0.24.0"}}),
    "tgi": ({"owned_by": "m"}, {"/info": {"max_concurrent_requests": 64, "version": "3.3.6"}}),
    "mlx": ({}, {"/health": {"status": "ok"}}),
    "dynamo": ({"owned_by": "nvidia"}, {"/health": {"status": "healthy", "endpoints": []}}),
    "openai": ({"owned_by": "someone"}, {}),
}


def render(messages):
    return "".join(f"{m['role']}: {m['content']}\n" for m in messages) + "assistant:"


def words_after(ids, count, weights=""):
    """Plain words, so that text and ids map one to one. Each depends on all before it."""
    words = []
    for _ in range(count):
        word = vocabulary.WORDS[
            hash((len(weights), *ids, *vocabulary.encode("".join(words)))) % len(vocabulary.WORDS)
        ]
        words.append(f" {word.strip()}")
    return words


class Engine(Served):
    def __init__(self, name, port=0):
        super().__init__(port)
        self.engine, self.legs, self.running, self.most_running = name, [], 0, 0
        self.seconds_per_token, self.open = 0.005, asyncio.Event()
        # What writes its answers, and how many tokens with no text it counts before each.
        self.write, self.hidden_tokens = words_after, 0
        self.generates_on = {"/v1/chat/completions", "/v1/completions"}
        # SGLang holds a request to its KV, but lists the model's whole context.
        self.most_tokens = inf
        self.closing = "data: [DONE]\n\n"
        self.open.set()
        card, self.routes = ENGINES[name]
        self.cards = [{"id": "m", "object": "model", "created": 1} | card]

    def load(self, weights):
        self.write = partial(words_after, weights=weights)
        if route := {"sglang": "/model_info", "llama.cpp": "/props"}.get(self.engine):
            self.routes = self.routes | {
                route: self.routes.get(route, {}) | {"model_path": weights}
            }

    async def __call__(self, scope, receive, send):
        await (await self._answer(Request(scope, receive)))(scope, receive, send)

    async def _answer(self, request):
        routes, path = self.routes, request.scope["path"]
        if path == "/v1/models":
            return JSONResponse({"data": self.cards})
        if request.method == "GET":
            return JSONResponse(routes[path]) if path in routes else Response("404", 404)
        body = await request.json()
        match self.engine, path:
            case "llama.cpp", "/apply-template":
                return JSONResponse({"prompt": render(body["messages"])})
            case "llama.cpp", "/tokenize":
                texts = body["content"] if isinstance(body["content"], list) else [body["content"]]
                return JSONResponse({"tokens": [i for t in texts for i in vocabulary.encode(t)]})
            case "llama.cpp", "/detokenize":
                return JSONResponse({"content": vocabulary.decode(body["tokens"])})
            case "sglang", "/tokenize":
                text = body.get("prompt") or render(body["messages"])
                if isinstance(text, list):
                    return JSONResponse({"tokens": list(map(vocabulary.encode, text))})
                return JSONResponse({"tokens": vocabulary.encode(text)})
            case "sglang", "/detokenize":
                return JSONResponse({"text": vocabulary.decode(body["tokens"])})
        if path not in self.generates_on:
            return Response("404", 404)
        if not body:
            return Response("400", 400)
        self.legs.append(body)
        prompt = body.get("input_ids") or body.get("prompt") or render(body["messages"])
        ids = vocabulary.encode(prompt) if isinstance(prompt, str) else prompt
        if len(ids) + body.get("max_tokens", 0) > self.most_tokens:
            return JSONResponse({"message": "It exceeds the maximum context length."}, 400)
        words = self.write(ids, body.get("max_tokens", 16))
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(words)}
        usage["total_tokens"] = len(ids) + len(words)
        if self.engine == "sglang":
            usage["completion_tokens_details"] = {"reasoning_tokens": 0}
        is_chat = "messages" in body
        head = {"id": f"{self.port}-{len(self.legs)}", "created": self.port, "model": "m"}
        if not body.get("stream"):
            choice = {"index": 0, "message": {"content": "".join(words)}, "finish_reason": "length"}
            return JSONResponse(head | {"choices": [choice], "usage": usage})
        head["object"] = "chat.completion.chunk" if is_chat else "text_completion"
        chunks = [head | chunk for chunk in self._chunks(body, words, usage)]
        return StreamingResponse(self._stream(chunks), media_type="text/event-stream")

    def _chunks(self, body, words, usage):
        """tests/engines/test_mocks_are_faithful.py compares these with the real engines'."""
        is_chat, options = "messages" in body, body.get("stream_options") or {}
        role = {"role": "assistant"} if self.engine == "mlx" else {}

        def chunk_of(text, **more):
            said = {"delta": role | ({"content": text} if text else {})}
            return {"choices": [{"index": 0} | (said if is_chat else {"text": text}) | more]}

        chunks = list(map(chunk_of, words))
        counts = accumulate(len(vocabulary.encode(word)) for word in words)
        for chunk, count in zip(chunks, counts, strict=True):
            if self.engine == "sglang" and options.get("continuous_usage_stats"):
                chunk["usage"] = usage | {"completion_tokens": count + self.hidden_tokens}
            if self.engine == "llama.cpp" and body.get("timings_per_token"):
                chunk["timings"] = {"predicted_n": count + self.hidden_tokens}
        if self.engine == "sglang" and not is_chat:
            chunks[-1]["choices"][0]["finish_reason"] = "length"
        else:
            chunks.append(chunk_of("", finish_reason="length"))
        if self.engine == "llama.cpp" and not is_chat:
            chunks[-1]["usage"] = usage
        elif options.get("include_usage"):
            kind = {"object": "chat.completion"} if self.engine == "mlx" else {}
            chunks.append({"choices": [], "usage": usage} | kind)
        if self.engine == "llama.cpp":
            chunks[-1]["timings"] = {"predicted_n": len(words) + self.hidden_tokens}
        opening = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": None}}]}
        return [opening] * (is_chat and not role) + chunks

    async def _stream(self, chunks):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            for chunk in chunks:
                await self.open.wait()
                await asyncio.sleep(self.seconds_per_token)
                yield f": keepalive\n\ndata: {json.dumps(chunk)}\n\n"
        finally:
            self.running -= 1
        yield self.closing


async def start_engine(stack, name, port=0):
    engine = Engine(name, port)
    await engine.serve(engine)
    stack.push_async_callback(engine.kill)
    return engine


class Front(Served):
    """Stands before an emulator, and answers in its place the paths that are in `instead`."""

    def __init__(self, backend):
        super().__init__()
        # A response, or an event that the request waits for.
        self.backend, self.instead, self.calls = backend, {}, Counter()

    async def __call__(self, scope, receive, send):
        self.calls[scope["path"]] += 1
        answer = self.instead.get(scope["path"], self.backend)
        if isinstance(answer, asyncio.Event):
            await answer.wait()
            answer = self.backend
        await answer(scope, receive, send)


async def start_front(stack, **options):
    front = Front(await stack.backend(**options))
    await front.serve(front)
    stack.push_async_callback(front.kill)
    return front


def shown(stack):
    """The backends, as /admin/status has them."""
    return stack.gateway.status.describe()["backends"]
