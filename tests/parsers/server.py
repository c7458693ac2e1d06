"""Serves each setup's scripted model as vLLM would, at /SETUP/NAME. It runs in vLLM's Python.

A request's `user` says what befalls its first leg: "die N" or "hold N", after N tokens.
"""

import json
import logging
import sys
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from scripted import Scripted
from setups import SETUPS

METRICS = (
    'vllm:num_requests_running{engine="0"} 0\nvllm:nixl_bytes_transferred_sum 0\n'
    'vllm:num_requests_kv_fetch_by_stage{engine="0",stage="waiting"} 0\n'
)
LEASE = {"do_remote_prefill": True, "remote_block_ids": [[1]], "remote_request_id": "r"}
LEASE |= dict.fromkeys(("remote_engine_id", "remote_host", "remote_port"), 1)
CARD = {"id": "m", "owned_by": "vllm", "root": "scripted", "max_model_len": 4096}
RESPONSE = {"max_output_tokens": 4093, "presence_penalty": 0.0, "frequency_penalty": 0.0}

one_at_a_time, released = threading.Lock(), threading.Event()
befallen = set()
model_of = cache(lambda name: Scripted(SETUPS[name]))


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        _, setup, _, route = self.path.split("/", 3)
        with one_at_a_time:
            model, body = model_of(setup), json.loads(data or "{}")
            answer = self.answer(model, route, body)
        if route == "v1/chat/completions" and body.get("stream"):
            return self.stream(answer, body)
        data = answer.encode() if isinstance(answer, str) else json.dumps(answer).encode()
        self.send_response(404 if answer is None else 200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def answer(self, model, route, body):
        match route:
            case "v1/chat/completions":
                return list(chunks(model, body)) if body.get("stream") else whole(model, body)
            case "tokenize" if "prompt" in body:
                return {"tokens": model.encode(body["prompt"])}
            case "detokenize":
                return {"prompt": model.tokenizer.decode(body["tokens"])}
            case "safe_cuts":
                return {
                    "cuts": model.safe_cuts(body["answer"]),
                    "tokens": model.length(body["answer"]),
                }
            case "hold" | "release":
                return released.clear() or {} if route == "hold" else released.set() or {}
        return {
            "health": {},
            "version": {"version": "0.35.0"},
            "metrics": METRICS,
            "v1/models": {"data": [CARD]},
            "v1/responses": f"data: {json.dumps({'response': RESPONSE})}\n\n",
        }.get(route)

    def stream(self, events, body):
        self.close_connection = True
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("connection", "close")
        self.end_headers()
        # A redo may have the very body of the first leg.
        key = self.path.split("/")[1], json.dumps([body["messages"], body.get("user")])
        is_first = "user" in body and key not in befallen
        befallen.add(key)
        fate, count = body["user"].split() if is_first else ("", -1)
        for number, event in enumerate(events):
            self.wfile.write(f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode())
            if number == int(count) and (fate == "die" or not released.wait(120)):
                return
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *arguments):
        pass


def ids_of(model, body):
    transfer, limit = body.get("kv_transfer_params", {}), body.get("max_tokens")
    ids = transfer.get("prompt_token_ids") or model.prompt(body["messages"][0]["content"])
    if "allowed_token_ids" in body:
        return ids, (body["allowed_token_ids"] * limit)[:limit]
    # Given ids are what the script has there anyway, but for those of a trial.
    if limit == 1 and "structured_outputs" in body and model.has_ended_reasoning(body, ids):
        return ids, [int(token) for token in body["logit_bias"]]
    return ids, model.after(ids)[:limit]


def whole(model, body):
    ids, tokens = ids_of(model, body)
    choice = {"index": 0, "message": model.message(body, ids, tokens), "finish_reason": "length"}
    counts = {"prompt_tokens": len(ids), "completion_tokens": len(tokens)}
    return {"choices": [choice], "usage": counts | {"total_tokens": len(ids) + len(tokens)}}


def chunks(model, body):
    transfer, limit = body.get("kv_transfer_params", {}), body.get("max_tokens")
    ids, tokens = ids_of(model, body)
    head = {"id": "x", "object": "chat.completion.chunk", "created": 1, "model": "m"}

    def usage(count):
        counts = {"prompt_tokens": len(ids), "total_tokens": len(ids) + count}
        details = {"completion_tokens_details": {"reasoning_tokens": 0}}
        return (
            counts
            | {"completion_tokens": count}
            | (details if model.setup.reasoning_parser else {})
        )

    role = {"index": 0, "delta": {"role": "assistant", "content": ""}}
    yield head | {"choices": [role], "usage": usage(0), "prompt_token_ids": ids}
    for count, (token, delta, finish) in enumerate(model.steps(body, ids, tokens, limit), 1):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        lease = LEASE if finish and transfer.get("do_remote_decode") else None
        tail = {"usage": usage(count), "kv_transfer_params": lease}
        yield head | {"choices": [choice | {"token_ids": [token]}]} | tail
    yield head | {"choices": [], "usage": usage(count)}


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # A leg that was cut.
            super().handle_error(request, address)


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # Some parsers log each text that is not a call.
    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
