"""Serves /v1/messages as a chat, as vLLM does. `responses.py` builds on the same `Translation`."""

import re
from abc import ABC, abstractmethod

import msgspec

from gateway.apis import MESSAGES
from gateway.apis.body import Body
from gateway.apis.messages.from_chat import MessagesFromChat
from gateway.apis.messages.to_chat import TRANSLATED, Habits, as_chat
from gateway.apis.translating import Untranslatable
from gateway.backends.legs import Json
from gateway.errors import Refusal
from gateway.lab.emulator.params import Params, Rejected, parse

_STOP_REASON = re.compile(rb'(?<="stop_reason":)"\w+"')
_SAME_IN_CHAT = "model stream temperature cache_salt kv_transfer_params ignore_eos stop".split()


class Translation(ABC):
    """Turns a request into a chat, and the chat's answer back."""

    def __init__(self, data: bytes) -> None:
        try:
            self.body: Json = msgspec.json.decode(data, type=Json)
            chat = {name: self.body[name] for name in _SAME_IN_CHAT if name in self.body}
            self.chat = chat | self._as_chat()
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            Refusal,
            Untranslatable,
        ):
            raise Rejected(400, "1 validation error in body", "body") from None

    def params(self) -> Params:
        options = {"include_usage": True, "continuous_usage_stats": True}
        streamed = {"stream_options": options} if self.chat.get("stream") else {}
        self._params = parse(msgspec.json.encode(self.chat | streamed))
        return self._params

    def events(self, chat_event: bytes) -> bytes:
        if chat_event.startswith(b"data: [DONE]"):
            return b""
        chunk = msgspec.json.decode(chat_event[6:])
        if "error" in chunk:
            return self._frame({"type": "error", "error": chunk["error"]})
        return self._events(chunk)

    def whole(self, chat: Json) -> Json:
        return self._whole(chat) | {"kv_transfer_params": chat["kv_transfer_params"]}

    def _frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))

    @abstractmethod
    def _as_chat(self) -> Json: ...

    @abstractmethod
    def _events(self, chunk: Json) -> bytes: ...

    @abstractmethod
    def _whole(self, chat: Json) -> Json: ...


class Messages(Translation):
    """It translates as the gateway does, which the tests on real vLLM hold to be right."""

    def __init__(self, data: bytes) -> None:
        self._form, self._aborted = MessagesFromChat(), False
        super().__init__(data)

    def _as_chat(self) -> Json:
        known = {name: value for name, value in self.body.items() if name in TRANSLATED}
        body = Body(MESSAGES, msgspec.json.encode({"model": "-", "max_tokens": 2**20} | known))
        chat: Json = msgspec.json.decode(as_chat(body, Habits(False, "none", True, True)).encoded())
        return chat | {name: self.body.get(name) for name in ("model", "max_tokens")}

    def _events(self, chunk: Json) -> bytes:
        self._aborted |= any(choice["finish_reason"] == "abort" for choice in chunk["choices"])
        if chunk["choices"]:
            return self._form.write(chunk)
        closing = self._form.write(chunk) + self._form.closing()
        # Anthropic has no stop reason for an abort.
        return _STOP_REASON.sub(b"null", closing) if self._aborted else closing

    def _whole(self, chat: Json) -> Json:
        aborted = chat["choices"][0]["finish_reason"] == "abort"
        return self._form.whole(chat) | ({"stop_reason": None} if aborted else {})
