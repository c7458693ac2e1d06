"""Reads the form of POST /v1/files as it comes, since its file may not fit in memory."""

from collections.abc import AsyncIterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from gateway.errors import bad_request

# All that a form may have besides its file.
MOST_OTHER_BYTES, _MOST_FIELDS = 64 * 1024, 16
LONGEST_FILENAME = 255


class FileForm:
    def __init__(self, content_type: str) -> None:
        self._kind, self._options = parse_options_header(content_type)
        self.filename = ""
        self._fields: dict[str, bytes] = {}
        self._name, self._header, self._value = "", b"", b""
        self._disposition: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self._has_ended = False

    def get(self, name: str) -> str | None:
        value = self._fields.get(name)
        return None if value is None else value.decode(errors="replace").strip()

    async def file_in(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """The other fields may come after it."""
        if self._kind.lower() != b"multipart/form-data" or not self._options.get(b"boundary"):
            raise bad_request("The body must be multipart/form-data, with a boundary.")
        try:
            parser = MultipartParser(
                self._options[b"boundary"],
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
            )
            async for piece in body:
                parser.write(piece)
                pieces, self._pieces = self._pieces, []
                yield b"".join(pieces)
        except FormParserError:
            raise bad_request("The body is not a valid multipart form.") from None
        if not self._has_ended:
            raise bad_request("The form does not end with its boundary.")
        if "file" not in self._fields:
            raise bad_request("The form has no field called file.", "file")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = parse_options_header(self._value)[1]
        self._header = self._value = b""

    def _on_part(self) -> None:
        given, self._disposition = self._disposition, {}
        self._name = name = given.get(b"name", b"").decode(errors="replace")
        if name in self._fields:
            raise bad_request(f"The form has {name:.60} twice.", name[:60])
        if len(self._fields) == _MOST_FIELDS:
            raise bad_request(f"The form is over the limit of {_MOST_FIELDS} fields.")
        self._fields[name] = b""
        if name == "file":
            self.filename = given.get(b"filename", b"").decode(errors="replace") or "upload"
            if len(self.filename) > LONGEST_FILENAME:
                raise bad_request(f"A file's name may have {LONGEST_FILENAME} characters.", "file")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            return self._pieces.append(data[start:end])
        self._fields[self._name] += data[start:end]
        if sum(map(len, self._fields.values())) > MOST_OTHER_BYTES:
            raise bad_request(f"Only the field called file may be over {MOST_OTHER_BYTES} bytes.")

    def _on_end(self) -> None:
        self._has_ended = True
