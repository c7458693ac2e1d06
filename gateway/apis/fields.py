"""Splits a JSON object into its fields, and reads one, taking whatever vLLM's parser takes.

That is Python's own. Unlike msgspec it takes NaN, numbers of any size, UTF-16, and half of a
surrogate pair, which is what JavaScript leaves of an emoji when it cuts a string.
"""

import codecs
import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from gateway.errors import Refusal, bad_request

# Reading a body holds up every stream, for a time that grows with these rather than with its bytes.
MOST_FIELDS = 1000
MOST_PARTS = 100_000
MOST_STRINGS = 500_000
MOST_VALUES = 2_500_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{[,'))
_HALF_A_PAIR = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F]..)"
)
_BETWEEN_VALUES = re.compile(r"[\s{:,]*")
_COLON = re.compile(r"\s*:\s*")

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def split_fields(data: bytes) -> dict[str, msgspec.Raw]:
    """Each value stays as the bytes that came."""
    try:
        if (encoding := json.detect_encoding(data)) not in ("utf-8", "utf-8-sig"):
            data = data.decode(encoding, "surrogatepass").encode(errors="backslashreplace")
        data = data.removeprefix(codecs.BOM_UTF8)
        # Splitting decodes only the names. Each value is checked when it is read.
        if len(data) > MOST_PARTS and data.count(b":") > MOST_PARTS:
            require_few_parts(data)
        fields = _split(data)
    except msgspec.ValidationError:
        raise bad_request("The body must be a JSON object.") from None
    except UnicodeError:
        raise bad_request("The body is not valid UTF-8.") from None
    except ValueError as error:
        raise bad_request(f"The body is not valid JSON: {error}") from None
    except RecursionError:
        raise bad_request("The body's JSON is nested too deeply.") from None
    if len(fields) > MOST_FIELDS:
        raise _too_many(MOST_FIELDS, "fields")
    return fields


def read_json(data: bytes | msgspec.Raw) -> Any:
    """Half of a pair reads as U+FFFD, so that the text is fit for a tokenizer, a hash or a log."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(_HALF_A_PAIR.sub(rb"\\ufffd", bytes(data).replace(b"\\\\", b"\\u005c")))


def _split(data: bytes) -> dict[str, msgspec.Raw]:
    try:
        if not data.isascii():
            data.decode()
        return _decode_fields(data)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeError):
        require_few_parts(data)
        return _split_leniently(data.decode(errors="surrogatepass"))


def _split_leniently(text: str) -> dict[str, msgspec.Raw]:
    if not isinstance(json.loads(text), dict):
        raise msgspec.ValidationError
    fields: dict[str, msgspec.Raw] = {}
    end_of, end = json.JSONDecoder().raw_decode, 0
    for _ in range(MOST_FIELDS + 1):
        if text[start := _skip(_BETWEEN_VALUES, text, end)] == "}":
            return fields
        name, end = end_of(text, start)
        end = end_of(text, start := _skip(_COLON, text, end))[1]
        value = text[start:end].encode(errors="backslashreplace")
        fields[name.encode(errors="replace").decode()] = msgspec.Raw(value)
    raise _too_many(MOST_FIELDS, "fields")


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def require_few_parts(raw: bytes | msgspec.Raw) -> None:
    """Counts without decoding, which is what would take the time and the memory."""
    if len(raw) <= MOST_PARTS:
        return
    marks = (data := bytes(raw)).translate(None, _NOT_STRUCTURE)
    # Most bodies are within the limits even with the marks in their text counted.
    if _excess(marks, marks.count(b'"')) is None:
        return
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if (quotes := marks.count(b'"')) <= 2 * MOST_STRINGS:
        marks = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if excess := _excess(marks, quotes):
        with suppress(msgspec.DecodeError):
            msgspec.json.decode(data, type=msgspec.Raw)  # Its depth may be the plainer cause.
        raise _too_many(*excess)


def _excess(marks: bytes, quotes: int) -> tuple[int, str] | None:
    if quotes > 2 * MOST_STRINGS:
        return MOST_STRINGS, "strings"
    if marks.count(b"{") + marks.count(b"[") > MOST_PARTS:
        return MOST_PARTS, "objects and lists"
    return (MOST_VALUES, "values") if marks.count(b",") >= MOST_VALUES else None


def _too_many(limit: int, what: str) -> Refusal:
    return bad_request(f"The body is over the limit of {limit} {what}.")
