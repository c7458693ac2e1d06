"""A multipart body, such as audio to transcribe.

It is written out anew for the backend, so that the backend cannot read a field that we did not.
"""

import json
import re
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any, NamedTuple

from gateway.apis.body import OURS_ALONE
from gateway.errors import bad_request

MOST_FIELDS, MOST_HEAD_BYTES, MOST_SETTING_BYTES = 256, 2048, 64 * 1024
_BOUNDARY = re.compile(r"[\w'()+,./:=? -]{1,200}", re.ASCII)
_BARE_BOUNDARY = re.compile(r"[\w'+.-]+", re.ASCII)
_UNFIT_TO_QUOTE = re.compile(r'["\\;\x00-\x1f\x7f]')


class _Part(NamedTuple):
    name: str
    content: bytes | memoryview
    # What follows its name in its head: a file's name and type.
    details: str = ""


class MultipartBody:
    """It has as much of `Body` as a route that passes through needs."""

    def __init__(self, content_type: str, data: bytes) -> None:
        self.size, head = len(data), Message()
        head["content-type"] = content_type[:MOST_HEAD_BYTES]
        boundary = head.get_boundary("")
        if head.get_content_type() != "multipart/form-data" or not _BOUNDARY.fullmatch(boundary):
            raise bad_request("The body must be multipart/form-data, with a boundary.")
        quoted = boundary if _BARE_BOUNDARY.fullmatch(boundary) else f'"{boundary}"'
        self.content_type = f"multipart/form-data; boundary={quoted}"
        self._delimiter = f"--{boundary}".encode()
        self._parts = [p for p in _split(data, self._delimiter) if p.name not in OURS_ALONE]
        self.model = self.get("model") or None
        if extra := self.get("vllm_xargs"):
            self.set("vllm_xargs", _without_engine_fields(extra))

    def get(self, name: str) -> str | None:
        """As for vLLM, the last of a name counts. The others are dropped."""
        part = next((part for part in reversed(self._parts) if part.name == name), None)
        if part is None:
            return None
        if len(part.content) > MOST_SETTING_BYTES:
            raise bad_request(f"{name} is over the limit of {MOST_SETTING_BYTES} bytes.", name)
        self._parts = [each for each in self._parts if each.name != name or each is part]
        return str(part.content, "utf-8", "replace")

    def first_set(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if self.get(name)), None)

    def set(self, name: str, value: Any) -> None:
        text = value if isinstance(value, str) else json.dumps(value)
        self._parts = [_Part(name, text.encode()), *(p for p in self._parts if p.name != name)]

    def encoded(self) -> bytes:
        pieces: list[bytes | memoryview] = []
        for name, content, details in self._parts:
            head = f'\r\nContent-Disposition: form-data; name="{name}"{details}\r\n\r\n'
            pieces += self._delimiter, head.encode(), content, b"\r\n"
        return b"".join([*pieces, self._delimiter, b"--\r\n"])


def _split(data: bytes, delimiter: bytes) -> list[_Part]:
    parts: list[_Part] = []
    start = data.find(delimiter) + len(delimiter)
    while not data.startswith(b"--", start):
        if len(parts) == MOST_FIELDS:
            raise bad_request(f"The form is over the limit of {MOST_FIELDS} fields.")
        end = data.find(b"\r\n" + delimiter, start)
        if end < 0:
            raise bad_request("The form does not end with its boundary.")
        gap = data.find(b"\r\n\r\n", start, min(end, start + MOST_HEAD_BYTES))
        if gap < 0:
            raise bad_request(f"A form field's headers do not end in {MOST_HEAD_BYTES} bytes.")
        head = HeaderParser().parsestr(data[start:gap].decode(errors="replace").lstrip())
        parts.append(_part(head, memoryview(data)[gap + 4 : end]))
        start = end + 2 + len(delimiter)
    return parts


def _part(head: Message, content: memoryview) -> _Part:
    try:
        name = collapse_rfc2231_value(head.get_param("name", "", "content-disposition"))
        file_name = head.get_filename()
    except (TypeError, ValueError):
        raise bad_request("A form field's Content-Disposition cannot be read.") from None
    if not name:
        raise bad_request("A form field has no name.")
    details = "" if file_name is None else f'; filename="{_plain(file_name)}"'
    if "content-type" in head:
        details += f"\r\nContent-Type: {_plain(head.get_content_type())}"
    return _Part(_plain(name), content, details)


def _plain(text: str) -> str:
    return _UNFIT_TO_QUOTE.sub("_", text.encode(errors="replace").decode())


def _without_engine_fields(extra: str) -> dict[str, Any]:
    try:
        return {name: v for name, v in json.loads(extra).items() if name not in OURS_ALONE}
    except (ValueError, RecursionError, AttributeError):
        raise bad_request("vllm_xargs must be a JSON object.", "vllm_xargs") from None
