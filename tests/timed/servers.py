"""Calls to timed servers, and to a gateway in front of them."""

import json
from contextlib import contextmanager
from random import Random
from signal import SIGKILL
from uuid import uuid4

import httpx

from loadtests.rig import PLAIN_HTTP, metric
from loadtests.timed.model import NAME, WORDS
from tests.support import answers
from tests.support.collector import wait_for

CHAT = "/v1/chat/completions"
# No wait here is a test of speed.
PATIENCE = 120
_ADMIN = {"authorization": "Bearer admin"}


def said(tokens, seed=0):
    """A user's message of that many tokens."""
    return {"role": "user", "content": " " + " ".join(Random(seed).choices(WORDS, k=tokens))}


def chat(messages, tokens, salt=None):
    """With no `salt`, it finds nothing in any cache."""
    body = {"model": NAME, "messages": messages, "max_tokens": tokens, "ignore_eos": True}
    return body | {"temperature": 0, "cache_salt": salt or uuid4().hex}


def completion(messages, tokens):
    body = chat(messages, tokens)
    body["prompt"] = body.pop("messages")[0]["content"]
    return body


def route_of(body):
    return CHAT if "messages" in body else "/v1/completions"


def ask(url, body, stream=False):
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = httpx.post(url + route_of(body), json=body | streaming, **PLAIN_HTTP)
    assert reply.is_success, reply.text
    return answers.from_response(reply)


@contextmanager
def endless(url, messages, asking=chat):
    """An answer that outlasts the test. Yields a function that reads it up to so many tokens."""
    body, words = asking(messages, 30_000) | {"stream": True}, []
    with httpx.stream("POST", url + route_of(body), json=body, **PLAIN_HTTP) as reply:
        lines = filter(None, reply.raise_for_status().iter_lines())

        def read(tokens):
            while len(words) < tokens:
                (choice,) = json.loads(next(lines).removeprefix("data: "))["choices"]
                words.extend(
                    (choice.get("text") or choice.get("delta", {}).get("content") or "").split()
                )
            return "".join(f" {word}" for word in words[:tokens])

        yield read


def prompt_tokens(url, source):
    return metric(url, "vllm:prompt_tokens_by_source_total", source=source)


def computed(url):
    return prompt_tokens(url, "local_compute")


def imported(url):
    return prompt_tokens(url, "external_kv_transfer")


class Servers:
    def __init__(self, rig, urls):
        self.rig, self.urls = rig, urls

    def kill(self, url):
        self.rig.signal(url, SIGKILL)
        self.rig.children[url].wait()

    def revive(self):
        for url in self.urls:
            if self.rig.children[url].poll() is not None:
                self.rig.restart(url)
        self.rig.wait_until_up(*self.urls, within=600)

    def other(self, url):
        return next(each for each in self.urls if each != url)

    def assert_no_block_is_held(self):
        wait_for(
            lambda: not any(metric(u, "vllm:kv_cache_usage_perc") for u in self.urls), PATIENCE
        )

    @contextmanager
    def gateway(self, backends=None, stall="off", **settings):
        classes = {"chat": {"ttft": "5m", "tpot": "10s", "stall": stall}}
        settings |= {"classes": classes, "timeouts": {"probe": "30s"}}
        gateway = Gateway(self.rig.gateway(backends or self.urls, **settings))
        try:
            wait_for(gateway.is_probed, PATIENCE)
            yield gateway
        finally:
            self.rig.kill(gateway.url)


class Gateway:
    def __init__(self, url):
        self.url = url

    def status(self):
        return httpx.get(f"{self.url}/admin/status", headers=_ADMIN, **PLAIN_HTTP).json()

    def is_probed(self):
        backends = self.status()["backends"]
        return all(b["up"] and b["cuts_probed"] and b["connector"] for b in backends)

    def request(self):
        """Its only one: the URL of its backend, and its tokens so far."""
        status = self.status()
        (request,) = status["requests"]
        urls = {backend["name"]: backend["url"] for backend in status["backends"]}
        return urls.get(request["backend"]), request["tokens"]

    def tokens_once_on(self, url):
        """Waits until its only request is there, and returns a count of tokens well past that."""
        wait_for(lambda: self.request()[0] == url, PATIENCE)
        return self.request()[1] + 20

    def admin(self, action, url):
        name = next(b["name"] for b in self.status()["backends"] if b["url"] == url)
        route = f"{self.url}/admin/backends/{name}/{action}"
        httpx.post(route, headers=_ADMIN, **PLAIN_HTTP).raise_for_status()

    def count(self, name, **labels):
        return metric(self.url, f"taichi_{name}_total", **labels)
