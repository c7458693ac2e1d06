"""Finds backends in a file, and among the addresses of a DNS name."""

import asyncio
import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

from gateway.config import BackendSettings, validate
from gateway.config.files import parse_yaml
from gateway.config.reading import read_text
from gateway.config.settings import Backends
from gateway.config.values import Section
from gateway.errors import UsageError
from gateway.http.resources import is_own_lack

_RESOLVE_TIMEOUT = 5.0
_NO_SUCH_NAME = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))
_COMMENT = re.compile(r"(^|[\s\ufeff])#.*")
_NEVER_A_HOST = re.compile(r"\d+|urls?|address(es)?", re.IGNORECASE)


class _Listing(Section):
    version: int = 1
    backends: Backends = []


def from_file(path: Path) -> list[BackendSettings]:
    """URLs, one to a line; or YAML like the config's `backends`, with or without that key."""
    text = read_text(path)
    lines = [re.findall(r"[^\s,;\ufeff]+", _COMMENT.sub("", line)) for line in text.split("\n")]
    if not (words := [word for line in lines for word in line]):
        # Most ways of writing a file empty it first.
        raise UsageError(f"{path} is empty; to list no backends, write []")
    plain = all(re.fullmatch(r"\w.*[^:]|\[[0-9a-fA-F:]+\]:\d+", word) for word in words)
    if plain:
        _require_addresses(path, lines)
    values = words if plain else parse_yaml(path, text)
    try:
        listing = validate(_Listing, values if isinstance(values, dict) else {"backends": values})
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if listing.version != 1:
        raise UsageError(f"{path}: version: must be 1")
    return listing.backends


def _require_addresses(path: Path, lines: list[list[str]]) -> None:
    """Any word is a valid host, so a title or a second column would become backends."""
    has_ports = any(":" in word for line in lines for word in line)
    for number, line in enumerate(lines, 1):
        for word in line:
            is_stray = has_ports and len(line) > 1 and not re.search(r"[:.]", word)
            if is_stray or _NEVER_A_HOST.fullmatch(word):
                raise UsageError(
                    f"{path}, line {number}: {word!r:.60} does not look like an address; "
                    "write a backend as host:port, and start a title or a note with #"
                )


async def from_dns(entry: BackendSettings) -> list[BackendSettings]:
    """A name that does not exist has no backends. A lookup that fails raises."""
    url = urlsplit(entry.url)
    port = url.port or (443 if url.scheme == "https" else 80)
    try:
        async with asyncio.timeout(_RESOLVE_TIMEOUT):
            found = await asyncio.get_running_loop().getaddrinfo(
                url.hostname, port, type=socket.SOCK_STREAM
            )
    except (OSError, UnicodeError) as error:
        no_such_name = isinstance(error, socket.gaierror) and error.errno in _NO_SUCH_NAME
        if no_such_name and not is_own_lack(error):
            return []
        raise UsageError(f"cannot look up {url.hostname}: {error or 'no answer in time'}") from None
    addresses = {str(address[0]) for *_, address in found}
    # A dual-stack server would otherwise be two backends.
    hosts = sorted([a for a in addresses if ":" not in a] or [f"[{a}]" for a in addresses])
    common = {"name": None, "tls_name": entry.tls_name or url.hostname}
    return [
        entry.model_copy(update=common | {"url": f"{url.scheme}://{host}:{port}{url.path}"})
        for host in hosts
    ]
