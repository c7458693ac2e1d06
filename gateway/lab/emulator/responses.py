"""/v1/responses. It translates as the gateway does, which tests on real vLLM hold to be right."""

import msgspec

from gateway.apis import RESPONSES
from gateway.apis.body import Body
from gateway.apis.responses.from_chat import ResponseFromChat
from gateway.apis.responses.habits import Feature, Habits
from gateway.apis.responses.to_chat import TRANSLATED, as_chat
from gateway.backends.legs import Json
from gateway.lab.emulator.apis import Translation
from gateway.lab.emulator.choice import Choice
from gateway.lab.emulator.params import Rejected
from gateway.lab.emulator.vocabulary import decode

# Each kept response, with its conversation.
Store = dict[str, tuple[Json, list[Json]]]

_HABITS = Habits(frozenset(Feature), defaults={"temperature": 1.0, "top_p": 1.0})
_SHOWN_TOOLS = ("function", "namespace", "custom", "tool_search")


class _Form(ResponseFromChat):
    """Like vLLM, it calls an aborted response completed."""

    # Set if its client has asked for the token ids.
    choice: Choice | None = None
    ended: Json | None = None

    def show(self, **fields: object) -> Json:
        self._response |= fields
        return self._response

    def _ended(self, items: list[Json], finish: str | None, usage: Json) -> Json:
        if choice := self.choice:
            said = _raw(choice.detokenizer.text, choice.output) if choice.output else []
            self.show(
                input_messages=_raw(decode(choice.prompt), choice.prompt), output_messages=said
            )
        self.ended = super()._ended(items, finish, usage)
        return self.ended


def _raw(text: str, ids: list[int]) -> list[Json]:
    return [{"message": text, "tokens": ids, "type": "raw_message_tokens"}]


class Responses(Translation):
    def __init__(self, data: bytes, store: Store | None) -> None:
        """With no `store`, none is kept."""
        self._store = store
        super().__init__(data)
        self.id = str(self.body.get("request_id") or self._form.shown_id(None))

    def accepted(self, choice: Choice, model: str) -> None:
        params = self._params
        self._form.choice = choice if self.body.get("enable_response_messages") else None
        self._form.show(
            id=self.id,
            model=model,
            max_output_tokens=params.max_tokens_in_force,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            input_messages=None,
            output_messages=None,
        )

    def keep_as_queued(self) -> Json:
        queued = self._form.show() | {"status": "queued"}
        if self._store is not None:
            self._store[self.id] = queued, []
        return queued

    def _as_chat(self) -> Json:
        given, store = self.body, self._store or {}
        if given.get("background") and self._store is None:
            raise Rejected(400, "Background mode needs --store-responses.", "background")
        if (previous := given.get("previous_response_id")) and previous not in store:
            raise Rejected(404, f"Response with id '{previous}' not found.", "response_id")
        known = {name: value for name, value in given.items() if name in TRANSLATED}
        known["tools"] = [t for t in given.get("tools") or () if t["type"] in _SHOWN_TOOLS]
        known.pop("include", None)
        chat, callees = as_chat(Body(RESPONSES, msgspec.json.encode(known)), _HABITS)
        self._form = _Form(Body(RESPONSES, msgspec.json.encode(given)), callees, _HABITS.defaults)
        fields: Json = msgspec.json.decode(chat.encoded())
        earlier = [m for m in store[previous][1] if m["role"] != "system"] if previous else []
        start = int(bool(given.get("instructions")))
        fields["messages"][start:start] = earlier
        return fields

    def _events(self, chunk: Json) -> bytes:
        events = self._form.write(chunk) + (b"" if chunk["choices"] else self._form.closing())
        self._keep()
        return events

    def _whole(self, chat: Json) -> Json:
        response = self._form.whole(chat)
        self._keep()
        return response

    def _keep(self) -> None:
        response = self._form.ended
        if response and self._store is not None and self.body.get("store") is not False:
            said = [i["content"][0]["text"] for i in response["output"] if i["type"] == "message"]
            turn = {"role": "assistant", "content": "".join(said)}
            self._store[self.id] = response, [*self.chat["messages"], turn]
