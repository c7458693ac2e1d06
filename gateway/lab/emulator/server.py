"""The emulator's HTTP routes."""

import asyncio
import socket
from collections import deque
from time import time
from typing import Any
from uuid import uuid4

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response as HttpResponse
from starlette.types import Receive, Scope, Send

from gateway.api.replies import json_response
from gateway.api.server import DIRECT_WRITE, HttpServer
from gateway.lab.emulator import metrics, vocabulary
from gateway.lab.emulator.core import SIDE_CHANNEL, Call, Core, Options
from gateway.lab.emulator.params import Params, Rejected, parse
from gateway.lab.emulator.response import Response, event

VLLM_IDLE_SECONDS = 5


class Emulator:
    def __init__(self, options: Options, host: str, port: int) -> None:
        """Other emulators reach this one at `host` and `port` to read its KV."""
        self.core = Core(options, host, port)
        self._options = options
        self._created = int(time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._route(request, send)
        except Rejected as rejected:
            response = json_response(rejected.body, rejected.status)
        except ClientDisconnect:
            response = HttpResponse(status_code=400)
        if response:
            await response(scope, receive, send)

    async def _route(self, request: Request, send: Send) -> HttpResponse | None:
        options, path = self._options, request.scope["path"]
        authorised = request.headers.get("authorization") == f"Bearer {options.api_key}"
        if options.api_key and path.startswith("/v1") and not authorised:
            return json_response({"error": "Unauthorized"}, 401)
        match request.method, path:
            case "POST", "/v1/chat/completions" | "/v1/completions":
                return await self._generate(request, send, is_chat="chat" in path)
            case "GET", "/health":
                return HttpResponse(status_code=503 if self.core.dead else 200)
            case "GET", "/version":
                return json_response({"version": options.version})
            case "GET", "/metrics":
                return HttpResponse(metrics.render(self.core), media_type="text/plain")
            case "GET", "/v1/models":
                card = {"id": options.model, "object": "model", "created": self._created}
                card |= {"owned_by": "vllm", "root": "emulated", "parent": None}
                card |= {"max_model_len": options.max_model_len, "permission": []}
                return json_response({"object": "list", "data": [card]})
            case "POST", "/tokenize":
                params = parse(await request.body())
                ids = params.prompts(is_chat=params.messages is not None)[0]
                counts = {"count": len(ids), "max_model_len": options.max_model_len}
                return json_response(counts | {"tokens": ids, "token_strs": None})
            case "POST", "/detokenize":
                try:
                    return json_response(
                        {"prompt": vocabulary.decode((await request.json())["tokens"])}
                    )
                except (ValueError, LookupError, TypeError):
                    raise Rejected(400, "tokens must be a list of token ids.", "tokens") from None
            case "POST", _ if path == SIDE_CHANNEL and not self.core.dead:
                return json_response({"result": self._side_channel(await request.json())})
        return json_response({"detail": "Not Found"}, 404)

    def _side_channel(self, message: dict[str, Any]) -> str:
        if message["digest"] is not None:
            return self.core.leases.read(message["name"], message["digest"])
        self.core.leases.free(message["name"])
        return "ok"

    def _accept(self, params: Params, is_chat: bool, request_id: str) -> Response:
        options = self._options
        if self.core.dead:
            raise Rejected(500, "The server had an error while processing your request.")
        envelope = {"id": request_id, "created": int(time()), "model": options.model}
        envelope["system_fingerprint"] = f"vllm-{options.version}-emulated"
        try:
            if params.model and params.model != options.model:
                raise Rejected(404, f"The model `{params.model}` does not exist.", "model")
            if params.logit_bias and options.profile.draft_tokens:
                raise Rejected(
                    400, "Speculative decoding does not support logit_bias.", "logit_bias"
                )
            for prompt in params.prompts(is_chat) if _has_ids(params) else ():
                if prompt and not 0 <= min(prompt) <= max(prompt) < len(vocabulary.PIECES):
                    raise Rejected(400, f"Token id {max(prompt, key=abs)} is out of vocabulary")
            return Response(params, is_chat, envelope, options.max_model_len, options.reasons)
        except Rejected:
            self.core.give_back(params.transfer)
            raise

    async def _generate(self, request: Request, send: Send, is_chat: bool) -> HttpResponse | None:
        params = parse(await request.body())
        request_id = request.headers.get("x-request-id") or uuid4().hex[:16]
        try:
            response = self._accept(params, is_chat, request_id)
        except Rejected as rejected:
            # vLLM finds this one only after it has sent its headers.
            if params.stream and "vocabulary" in str(rejected.body):
                body = event(rejected.body) + b"data: [DONE]\n\n"
                return HttpResponse(body, media_type="text/event-stream")
            raise
        feed = _Feed(response, request.scope.get(DIRECT_WRITE))
        call = Call(response, feed.deliver)
        hang_up = asyncio.ensure_future(request.receive())
        hang_up.add_done_callback(lambda _: feed.close())
        try:
            if params.stream:
                headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            self.core.submit(call)
            await feed.drain_into(send)
        finally:
            hang_up.cancel()
            self.core.cancel(call)
        if params.stream:
            await send({"type": "http.response.body", "body": b""})
            return None
        if feed.error:
            raise feed.error
        whole = msgspec.json.encode(response.whole()) if response.finished else b""
        return HttpResponse(whole, media_type="application/json")


def _has_ids(params: Params) -> bool:
    return isinstance(params.prompt, list) or "prompt_token_ids" in params.transfer


class _Feed:
    """Takes events from the engine's step, which cannot wait, to a client that may be slow."""

    def __init__(self, response: Response, direct_write: Any) -> None:
        self.error: Rejected | None = None
        self._response, self._direct_write = response, direct_write
        self._events: deque[bytes] = deque()
        self._wake = asyncio.Event()
        self._closed = False

    def deliver(self, events: list[bytes] | Rejected) -> None:
        if isinstance(events, Rejected):
            self.error = events
            streamed = self._response.params.stream
            events = [event(events.body), b"data: [DONE]\n\n"] if streamed else []
        for each in events:
            if self._events or not (self._direct_write and self._direct_write(each)):
                self._events.append(each)
                self._wake.set()
        if self.error or self._response.finished:
            self.close()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    async def drain_into(self, send: Send) -> None:
        while self._events or not self._closed:
            if self._events:
                await send(
                    {"type": "http.response.body", "body": self._events[0], "more_body": True}
                )
                self._events.popleft()
            else:
                await self._wake.wait()
                self._wake.clear()


async def emulate(options: Options, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    emulator = Emulator(options, socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
    await HttpServer(emulator, VLLM_IDLE_SECONDS).serve_until_signal(listener)
