"""All the text of one choice so far, by field, and what is new in a leg that writes it again."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import msgspec

from gateway.backends.legs import Json

# "content", "reasoning", or a tool call's index with "name" or "arguments".
Field = str | tuple[int, str]
_TEXT_FIELDS = {"text": "content", "content": "content", "reasoning": "reasoning"}
_OLD_REASONING = "reasoning_content"


def pieces_of(delta: Json) -> list[tuple[Field, str]]:
    """`delta` is a chat's, or a completion's choice."""
    return [(field, holder[name]) for field, holder, name in _places(delta)]


def _places(delta: Json) -> Iterator[tuple[Field, Json, str]]:
    for name, field in _TEXT_FIELDS.items():
        if delta.get(name):
            yield field, delta, name
    if delta.get(_OLD_REASONING):
        yield _OLD_REASONING if delta.get("reasoning") else "reasoning", delta, _OLD_REASONING
    for call in delta.get("tool_calls") or ():
        for name in ("name", "arguments"):
            if (call.get("function") or {}).get(name):
                yield (call.get("index") or 0, name), call["function"], name


class Transcript:
    def __init__(self) -> None:
        # As the inside of a JSON string, which saves the shortcut a decoding.
        self.fields: defaultdict[Field, bytearray] = defaultdict(bytearray)

    def add(self, pieces: list[tuple[Field, str]]) -> None:
        for field, text in pieces:
            if type(text) is not str:
                raise TypeError("not text")
            self.fields[field] += msgspec.json.encode(text)[1:-1]

    def ends(self) -> dict[Field, int]:
        return {field: len(text) for field, text in self.fields.items()}

    def text(self, field: Field, start: int = 0, end: int | None = None) -> str:
        inside = bytes(self.fields.get(field, b"")[start:end])
        return msgspec.json.decode(b'"%b"' % inside, type=str)

    def since(self, ends: Mapping[Field, int]) -> dict[Field, str]:
        texts = {field: self.text(field, ends.get(field, 0)) for field in self.fields}
        return {field: text for field, text in texts.items() if text}


class Differs(Exception):
    pass


class Repeat:
    """Takes off a leg's events what the client has already. It raises unless they are the same."""

    def __init__(self, texts: dict[Field, str], ids: list[int]) -> None:
        self._texts, self._ids = texts, ids
        self._matched, self._matched_ids = dict.fromkeys(texts, 0), 0
        self._calls = {field[0] for field in texts if isinstance(field, tuple)}

    def take_off(self, choice: Json) -> tuple[int, bool]:
        """Returns the number of tokens that were taken off, and whether anything is left."""
        count, delta = self._take_ids(choice), choice.get("delta") or choice
        for field, holder, name in list(_places(delta)):
            holder[name] = self._new_part(field, holder[name])
        if delta.get("tool_calls"):
            self._take_calls(delta)
        if self._texts and (pieces := pieces_of(delta)):
            # Whether a parser shows the blanks before a call depends on where its leg began.
            if not (self._calls and len(pieces) == 1 and (delta.get("content") or "").isspace()):
                raise Differs
            delta["content"] = ""
        has_more = self._texts or self._matched_ids < len(self._ids)
        if (finish := choice.get("finish_reason")) and has_more:
            raise Differs
        choice.pop("prompt_token_ids", None)
        return count, bool(finish or choice.get("token_ids") or pieces_of(delta))

    def _take_ids(self, choice: Json) -> int:
        ids, start = choice.get("token_ids") or [], self._matched_ids
        count = min(len(ids), len(self._ids) - start)
        if ids[:count] != self._ids[start : start + count]:
            raise Differs
        self._matched_ids += count
        for values in [*(choice.get("logprobs") or {}).values(), ids]:
            del (values or [])[:count]
        return count

    def _new_part(self, field: Field, text: str) -> str:
        if (expected := self._texts.get(field)) is None:
            return text
        start = self._matched[field]
        count = min(len(text), len(expected) - start)
        if not expected.startswith(text[:count], start):
            raise Differs
        self._matched[field] += count
        if self._matched[field] == len(expected):
            del self._texts[field]
        return text[count:]

    def _take_calls(self, delta: Json) -> None:
        """A call that the client knows keeps the id that it was first given."""
        if self._texts.get("content", "")[self._matched.get("content", 0) :].isspace():
            del self._texts["content"]
        calls = []
        for call in delta.pop("tool_calls"):
            if (index := call.get("index") or 0) not in self._calls:
                calls.append(call)
            elif new := {name: text for name, text in (call.get("function") or {}).items() if text}:
                calls.append({"index": index, "function": new})
        delta |= {"tool_calls": calls} if calls else {}
