"""A client's request body. Values stay as the bytes that came, so no field is lost or changed."""

import json
import re
from typing import Any

import msgspec
from pydantic import TypeAdapter, ValidationError

from gateway.apis.base import Api
from gateway.apis.fields import read_json, require_few_parts, split_fields
from gateway.errors import bad_request

# Fields that steer the engine. A client's own transfer parameters can kill it.
OURS_ALONE = (
    *("kv_transfer_params", "ec_transfer_params", "priority"),
    # SGLang's and llama.cpp's
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "rid", "data_parallel_rank"),
    *("routed_dp_rank", "disagg_prefill_dp_rank", "id_slot"),
)
_LARGE = ("messages", "prompt", "tools", "input", "system", "instructions")
_FILLED_LIST = re.compile(rb"\[\s*[^\s\]]").match
# vLLM refuses a larger `n`.
_MOST_CHOICES = 16_384
# As vLLM reads them: "true" and 1 are true, and "2" is 2.
_as_bool, _as_int = TypeAdapter(bool).validate_python, TypeAdapter(int).validate_python


class Body:
    def __init__(self, api: Api, data: bytes | dict[str, Any]) -> None:
        """`data` is JSON, or its fields with each value as JSON."""
        self.api, self.is_chat = api, api.has_choices and api.has_turns
        self.fields: dict[str, Any] = data if isinstance(data, dict) else split_fields(data)
        self.size = sum(map(len, data.values())) if isinstance(data, dict) else len(data)
        self._values: dict[str, Any] = {}
        self._drop_engine_fields()
        self.model: str | None = self._typed("model", str, "a string") or None
        self.streamed = self._streams()
        self.stream_options: dict[str, Any] = self._typed("stream_options", dict, "an object") or {}
        # The most tokens that the answer may have; `None` means the rest of the context.
        self.token_limit = self._token_limit()
        api.check(self)

    def require_messages(self) -> None:
        if not self.has_items("messages"):
            raise bad_request("messages must be a list of at least one message.", "messages")

    def get(self, name: str) -> Any:
        """A field's value, or `None` if it is absent."""
        if name not in self.fields:
            return None
        if name not in self._values:
            self._values[name] = decode_value(name, self.fields[name])
        return self._values[name]

    def has_items(self, name: str) -> bool:
        """Whether it is a list that is not empty, found without reading it."""
        return name in self.fields and bool(_FILLED_LIST(self.fields[name]))

    def first_set(self, names: tuple[str, ...]) -> str | None:
        """The first of these fields that is there, and not null, false or empty."""
        if self.fields.keys().isdisjoint(names):
            return None
        return next((name for name in names if self.get(name)), None)

    def set(self, name: str, value: Any) -> None:
        self._values[name], self.fields[name] = value, msgspec.Raw(json.dumps(value).encode())

    def encoded(self, **changes: Any) -> bytes:
        return msgspec.json.encode(self.fields | changes)

    def forget_values(self) -> None:
        """A decoded prompt takes several times the memory of its bytes."""
        for name in _LARGE:
            self._values.pop(name, None)

    @property
    def has_tools(self) -> bool:
        return any(map(self.has_items, self.fields.keys() & ("tools", "functions")))

    @property
    def choices(self) -> int:
        """For each prompt. In a beam search these are the beams."""
        if not self.api.has_choices or (given := self.get("n")) is None:
            return 1
        try:
            return min(max(_as_int(given), 1), _MOST_CHOICES)
        except ValidationError:
            return 1

    def _token_limit(self) -> Any:
        for name in self.api.limit_fields:
            if (limit := self.get(name)) is not None:
                return limit
        return self.api.default_limit

    def _streams(self) -> bool:
        given = self.get("stream")
        if given is None or isinstance(given, bool):
            return bool(given)
        try:
            self.set("stream", streams := _as_bool(given))
        except ValidationError:
            raise bad_request("stream must be true or false.", "stream") from None
        return streams

    def _typed(self, name: str, kind: type, described: str) -> Any:
        value = self.get(name)
        if value is not None and not isinstance(value, kind):
            raise bad_request(f"{name} must be {described}.", name)
        return value

    def _drop_engine_fields(self) -> None:
        for name in self.fields.keys() & OURS_ALONE:
            del self.fields[name]
        extra = self.get("vllm_xargs")
        if isinstance(extra, dict) and any(name in extra for name in OURS_ALONE):
            self.set("vllm_xargs", {k: v for k, v in extra.items() if k not in OURS_ALONE})
        if self.api.id_field:
            # It would become the stored answer's id, and could replace someone else's.
            self.fields.pop(self.api.id_field, None)


def decode_value(name: str, raw: bytes | msgspec.Raw) -> Any:
    require_few_parts(raw)
    try:
        return read_json(raw)
    except (ValueError, RecursionError):
        raise bad_request(f"{name:.60} cannot be read as JSON.", name[:60]) from None
