"""Finds out, from a vLLM server's behaviour, how it goes on with an answer from its token ids.

No route reports its parsers or its sampling defaults, and a model's name says nothing of either.
"""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from gateway.backends.calling import call_each
from gateway.backends.forcing import Forced, detokenize, force
from gateway.backends.legs import Json
from gateway.http.client import FIRST_EVENT_ONLY, is_unclear, json_of

# A probe that generates a token waits behind whatever the backend is prefilling.
_TIMEOUT = 60.0
_PROMPT = [11, 12, 13]
_WORD = " word"
# At the start of a leg, some tool parsers take these for a call, and swallow what follows.
_OPENERS = ("[", '{"')
_TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
# A limit this close to the context is the context, less the probe's own prompt.
_TEMPLATE_TOKENS = 256
# At this height a repetition penalty of 1.01 moves a logit by more than the margin.
_HIGH_BIAS, _MARGIN = 70.0, 0.5


@dataclass(frozen=True, slots=True)
class Defaults:
    """What a server adds to a request. Each of these would start again on a new leg."""

    # The limit of a chat that sets none; and a limit that no request can raise.
    token_limit: int | None = None
    token_cap: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # It takes `logit_bias`, and has no repetition penalty that would scale it.
    bias_is_exact: bool = True


@dataclass(frozen=True, slots=True)
class Continuation:
    # `None` if it does not tell them.
    defaults: Defaults | None = None
    # Why it cannot go on with any chat, or with one that offers tools.
    why_not_chat: str | None = None
    why_not_with_tools: str | None = None
    # Under its parsers, a stream may not add up to the answer that it would give in one piece.
    differs_when_whole: bool = False
    parses_reasoning: bool = False
    # On some accelerators a request with a seed is refused.
    takes_seed: bool = False
    # A plain word's token and its text, with which a cut is tried out.
    word: tuple[int, str] = (0, "")
    # False while a probe has had no clear answer, and so has to be made again.
    settled: bool = True
    # Our legs get this only after their last token, which must not wait for it.
    fingerprint: object = field(default=None, compare=False)


class _Unclear(Exception):
    """The server was busy or broken, which says nothing of what it can do."""


async def probe_continuation(client: httpx.AsyncClient, model: str) -> Continuation:
    probe = _Probe(client, model)
    try:
        defaults, chat, takes_seed = await _all(probe.defaults(), probe.chat(), probe.takes_seed())
    except (_Unclear, httpx.HTTPError):
        return Continuation(settled=False)
    found: Continuation = replace(chat, defaults=defaults, takes_seed=takes_seed)
    return found


async def _all(*calls: Awaitable[Any]) -> list[Any]:
    """As `gather`, but no call outlives a failure."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


class _Probe:
    def __init__(self, client: httpx.AsyncClient, model: str) -> None:
        self._client, self._model = client, model

    async def defaults(self) -> Defaults | None:
        cards = json_of(_clear(await self._client.get("/v1/models"))).get("data") or ()
        lengths = [card.get("max_model_len") for card in cards if isinstance(card, dict)]
        context = max([n for n in lengths if type(n) is int], default=0)
        room = max(context - _TEMPLATE_TOKENS, context // 2, 1)
        plain, raised, exact = await _all(
            self._begun(None), self._begun(room), self._bias_is_exact()
        )
        limit, cap = plain.get("max_output_tokens"), raised.get("max_output_tokens")
        penalties = [plain.get(f"{kind}_penalty") or 0 for kind in ("presence", "frequency")]
        if not all(isinstance(each, int | float) for each in (limit, cap, *penalties)):
            return None
        limit, cap = (int(each) if each < room else None for each in (limit, cap))
        return Defaults(limit, cap, penalties[0], penalties[1], exact)

    async def takes_seed(self) -> bool:
        body = {"prompt": _PROMPT, "max_tokens": 1, "temperature": 1, "seed": 1}
        return (await self._post("/v1/completions", body)).is_success

    async def _begun(self, limit: int | None) -> Json:
        """A response's first event shows the sampling settings that it will run with."""
        body = {"input": "Hi", "stream": True, "store": False, "max_output_tokens": limit}
        body["kv_transfer_params"] = {"prompt_token_ids": _PROMPT}
        reply = await self._post("/v1/responses", body, extensions={FIRST_EVENT_ONLY: True})
        data = reply.content.partition(b"data:")[2].partition(b"\n")[0]
        response = json_of(httpx.Response(reply.status_code, content=data)).get("response")
        return response if isinstance(response, dict) else {}

    async def _bias_is_exact(self) -> bool:
        """Biases a token of the prompt and a new one into a near tie, which a penalty would tip."""
        seen, new = _PROMPT[-1], _PROMPT[-1] + 1
        try:
            draws = await _all(self._draw({seen: 0.0}), self._draw({new: 0.0}))
            first, second = (draw["logprobs"]["token_logprobs"][0] for draw in draws)
            tie = _HIGH_BIAS + first - second
            draws = await _all(
                *(self._draw({seen: _HIGH_BIAS, new: tie + by}) for by in (-_MARGIN, _MARGIN))
            )
            return [draw["token_ids"] for draw in draws] == [[seen], [new]]
        except (LookupError, TypeError):
            return False

    async def _draw(self, biases: dict[int, float]) -> Any:
        body: Json = {"prompt": _PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        body |= {"allowed_token_ids": list(biases), "logit_bias": biases, "return_token_ids": True}
        return json_of(await self._post("/v1/completions", body))["choices"][0]

    async def chat(self) -> Continuation:
        tokens = await _all(*(self._last_token(text) for text in (_WORD, *_OPENERS)))
        if None in tokens:
            return Continuation(
                why_not_chat="the backends' /tokenize and /detokenize do not answer"
            )
        prompt = [tokens[0][0]] * 3
        forced = await _all(
            *(self._force(prompt, token, tools) for tools in (False, True) for token, _ in tokens)
        )
        if forced[0].prompt_ids != prompt:
            # A vLLM that does not know the field ignores it, and would start the answer again.
            why = "the backends cannot continue a chat from token ids"
            why += " (with no connector, vLLM 0.36 needs --enable-prompt-token-ids)"
            return Continuation(why_not_chat=why, word=tokens[0])
        altered = [
            "".join(each.texts.values()) != 2 * text
            for each, (_, text) in zip(forced, 2 * tokens, strict=True)
        ]
        alters_text = any(altered[: len(tokens)])
        why = "the backends' parser changes the text with which a leg begins"
        parses_reasoning = forced[0].counts_reasoning or "reasoning" in forced[0].texts
        return Continuation(
            why_not_chat=why if alters_text else None,
            why_not_with_tools=why if any(altered) else None,
            # In one piece, reasoning parsers drop special tokens, or show open reasoning as text.
            differs_when_whole=alters_text or parses_reasoning,
            parses_reasoning=parses_reasoning,
            word=tokens[0],
            fingerprint=forced[0].fingerprint,
        )

    async def _last_token(self, text: str) -> tuple[int, str] | None:
        """With the text that it has in mid-answer, where a leading space is not dropped."""
        body = {"prompt": text, "add_special_tokens": False}
        ids = json_of(await self._post("/tokenize", body)).get("tokens")
        if not (isinstance(ids, list) and ids and type(token := ids[-1]) is int):
            return None
        once, twice = await _all(
            *(call_each(self._client, detokenize(self._model, [token] * n)) for n in (1, 2))
        )
        if once is None or twice is None:
            raise _Unclear
        return token, twice.removeprefix(once)

    async def _force(self, prompt: list[int], token: int, tools: bool) -> Forced:
        body: Json = {"model": self._model, "messages": [{"role": "user", "content": "Hi"}]}
        body |= {"tools": _TOOLS} if tools else {}
        forced = await call_each(self._client, force(body, prompt, [token, token], _TIMEOUT))
        if forced is None:
            raise _Unclear
        return forced

    async def _post(self, path: str, body: Json, **options: Any) -> httpx.Response:
        body = body | {"model": self._model}
        return _clear(await self._client.post(path, json=body, timeout=_TIMEOUT, **options))


def _clear(response: httpx.Response) -> httpx.Response:
    if is_unclear(response.status_code):
        raise _Unclear
    return response
