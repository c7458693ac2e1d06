"""The emulator's HTTP routes."""

import asyncio
import re
import socket
from time import time
from typing import Any
from uuid import uuid4

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response as HttpResponse
from starlette.types import Receive, Scope, Send

from gateway.api.replies import json_response
from gateway.http.server import HttpServer
from gateway.http.wire import WIRE
from gateway.lab.emulator import apis, connectors, metrics, pooling, vocabulary
from gateway.lab.emulator.background import BackgroundRun
from gateway.lab.emulator.core import SIDE_CHANNEL, Core, Generation, Options
from gateway.lab.emulator.feed import Feed
from gateway.lab.emulator.params import Params, Rejected, parse
from gateway.lab.emulator.response import Response, event
from gateway.lab.emulator.responses import Responses, Store

VLLM_IDLE_SECONDS = 5
_RESPONSES_KEPT = 10_000
_STORED = re.compile(r"/v1/responses/([^/]+)(/cancel)?").fullmatch


class Emulator:
    def __init__(self, options: Options, host: str, port: int) -> None:
        """Other emulators reach this one at `host` and `port` to read its KV."""
        self.cores = [Core(options, host, port) for _ in range(options.ranks)]
        self.core = self.cores[0]
        for core in self.cores if options.expert_parallel else ():
            core.in_step = self.cores
        self._stored: Store = {}
        self._runs: dict[str, BackgroundRun] = {}
        self._started = time()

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
        options, path = self.core.options, request.scope["path"]
        authorised = request.headers.get("authorization") == f"Bearer {options.api_key}"
        if options.api_key and path.startswith("/v1") and not authorised:
            return json_response({"error": "Unauthorized"}, 401)
        match request.method, path:
            case "POST", "/v1/chat/completions" | "/v1/completions":
                return await self._generate(
                    request, send, parse(await request.body()), "chat" in path
                )
            case "POST", "/v1/messages" | "/v1/responses":
                data = await request.body()
                store = self._stored if options.setup.stores_responses else None
                api = apis.Messages(data) if "messages" in path else Responses(data, store)
                if len(self._stored) > _RESPONSES_KEPT:
                    del self._stored[oldest := next(iter(self._stored))]
                    self._runs.pop(oldest, None)
                return await self._generate(request, send, api.params(), True, api)
            case "POST", "/v1/messages/count_tokens":
                ids = apis.Messages(await request.body()).params().prompts(is_chat=True)[0]
                return json_response({"input_tokens": len(ids)})
            case _ if (stored := _STORED(path)) and stored[1] in self._stored:
                run = self._runs.get(stored[1])
                if run and stored[2]:
                    run.cancel()
                if run and request.query_params.get("stream") == "true":
                    return run.stream()
                return json_response(self._stored[stored[1]][0])
            case "POST", "/v1/embeddings" | "/v1/rerank" | "/rerank":
                field = "input" if "embeddings" in path else "documents"
                params = pooling.as_prefills(await request.body(), field)
                await self._generate(request, send, params, False)
                return json_response(pooling.answer(params.prompts(False), options.model, field))
            case "GET", "/query" if options.connector == "mooncake-producer":
                ids_by_rank = [{"engine_id": core.leases.engine_id} for core in self.cores]
                return json_response({str(rank): each for rank, each in enumerate(ids_by_rank)})
            case "GET", "/health":
                return HttpResponse(status_code=503 if self.core.dead else 200)
            case "POST", "/sleep" | "/wake_up":
                for core in self.cores:
                    core.set_asleep(path == "/sleep")
                return HttpResponse()
            case "GET", "/version":
                return json_response({"version": options.version})
            case "GET", "/metrics":
                return HttpResponse(
                    metrics.render(self.cores, self._started), media_type="text/plain"
                )
            case "GET", "/v1/models":
                card = {"id": options.model, "object": "model", "created": int(self._started)}
                card |= {"owned_by": "vllm-frontend-rs" if options.rust else "vllm"}
                card |= {"root": options.setup.weights, "parent": None}
                card |= {"max_model_len": options.max_model_len, "permission": []}
                adapters = [
                    card | {"id": name, "parent": options.model} for name in options.adapters
                ]
                return json_response({"object": "list", "data": [card, *adapters]})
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
        leases = next(
            (c.leases for c in self.cores if message["name"] in c.leases), self.core.leases
        )
        if message["digest"] is not None:
            return leases.read(message["name"], message["digest"])
        leases.free(message["name"])
        return "ok"

    def _accept(self, params: Params, is_chat: bool, request_id: str) -> Response:
        options = self.core.options
        if self.core.dead:
            raise Rejected(500, "The server had an error while processing your request.")
        envelope = {
            "id": request_id,
            "created": int(time()),
            "model": params.model or options.model,
        }
        envelope["system_fingerprint"] = f"vllm-{options.version}{_parallelism(options)}-emulated"
        try:
            if params.model and params.model not in (options.model, *options.adapters):
                raise Rejected(404, f"The model `{params.model}` does not exist.", "model")
            if params.logit_bias and options.profile.draft_tokens:
                raise Rejected(
                    400, "Speculative decoding does not support logit_bias.", "logit_bias"
                )
            for prompt in params.prompts(is_chat) if _has_ids(params) else ():
                if prompt and not 0 <= min(prompt) <= max(prompt) < len(vocabulary.PIECES):
                    raise Rejected(400, f"Token id {max(prompt, key=abs)} is out of vocabulary")
            return Response(params, is_chat, envelope, options.max_model_len, options.setup)
        except Rejected:
            self.core.give_back(params.transfer)
            raise

    def _core_for(self, request: Request) -> Core:
        rank = request.headers.get("x-data-parallel-rank", "")
        if rank.isdecimal() and int(rank) < len(self.cores):
            return self.cores[int(rank)]
        return min(self.cores, key=lambda core: len(core.calls))

    async def _generate(
        self,
        request: Request,
        send: Send,
        params: Params,
        is_chat: bool,
        api: apis.Translation | None = None,
    ) -> HttpResponse | None:
        request_id = request.headers.get("x-request-id") or uuid4().hex[:16]
        core, connector = self._core_for(request), self.core.options.connector
        if self.core.options.rust:
            params.transfer.pop("prompt_token_ids", None)
        if connector and params.transfer:
            # A response's id comes from its body, never from the header.
            known_as = api.id if isinstance(api, Responses) else request_id
            params.kv_transfer_params = connectors.to_core(connector, params.transfer, known_as)
        try:
            response = self._accept(params, is_chat, request_id)
        except Rejected as rejected:
            # vLLM finds this one only after it has sent its headers.
            if params.stream and "vocabulary" in str(rejected.body):
                body = event(rejected.body) + b"data: [DONE]\n\n"
                return HttpResponse(body, media_type="text/event-stream")
            raise
        if isinstance(api, Responses):
            api.accepted(response.choices[0], params.model or self.core.options.model)
            if api.body.get("background"):
                run = self._runs[api.id] = BackgroundRun(core, response, api)
                return run.stream() if params.stream else json_response(run.queued)
        feed = Feed(response, request.scope[WIRE], api)
        call = Generation(response, feed.deliver)
        hang_up = asyncio.ensure_future(request.receive())
        hang_up.add_done_callback(lambda _: feed.close())
        try:
            if params.stream:
                headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            core.submit(call)
            await feed.drain_into(send)
        finally:
            hang_up.cancel()
            core.cancel(call)
        if params.stream:
            await send({"type": "http.response.body", "body": b""})
            return None
        if feed.error:
            raise feed.error
        if not response.finished:
            return HttpResponse(media_type="application/json")
        return json_response(api.whole(response.whole()) if api else response.whole())


def _parallelism(options: Options) -> str:
    return f"-dp{options.ranks}" * (options.ranks > 1) + "-ep" * options.expert_parallel


def _has_ids(params: Params) -> bool:
    return isinstance(params.prompt, list) or "prompt_token_ids" in params.transfer


async def emulate(options: Options, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    emulator = Emulator(options, socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
    await HttpServer(emulator, VLLM_IDLE_SECONDS).serve_until_signal(listener)
