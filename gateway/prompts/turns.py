"""Recognises a request whose messages extend an earlier one's, so that only the rest is read.

It keeps checksums and counts, never text.
"""

from collections import OrderedDict
from dataclasses import dataclass
from zlib import crc32

from gateway.apis.body import Body
from gateway.prompts.prefixes import TEMPLATE_FIELDS, PrefixHashes

# A shorter conversation is quicker to read again.
_SHORTEST = 16 * 1024
# A turn takes up to 25 KB.
_MOST_GROUPS, _MOST_IN_A_GROUP = 4096, 4
_BEFORE_THE_MESSAGES = ("tools", "documents", "system", "instructions", *TEMPLATE_FIELDS)


@dataclass(slots=True)
class Conversation:
    """Up to the end of its last message."""

    # They are grouped by the checksum of their first 2**n bytes, for the largest n that they have.
    group: int
    length: int
    checksum: int
    # Known once a backend has counted it.
    tokens: int = 0
    answer_tokens: int = 0
    media_parts: int = 0
    hashes: PrefixHashes | None = None


@dataclass(slots=True)
class Sighting:
    turn: Conversation
    earlier: Conversation | None = None
    # The messages that `earlier` lacks, as a JSON list.
    added: bytes = b"[]"


class Turns:
    def __init__(self) -> None:
        self._groups: OrderedDict[int, list[Conversation]] = OrderedDict()

    def look_up(self, body: Body, cache: str) -> Sighting | None:
        raw = body.fields.get(body.api.prompt_field, b"") if body.api.has_turns else b""
        if len(raw) <= _SHORTEST + 64 or (data := memoryview(raw))[0] != ord("["):
            return None
        length = len(data) - 64 + len(bytes(data[-64:-1]).rstrip())
        checksum = crc32(ascii((body.api.path, body.model, cache, body.get("cache_salt"))).encode())
        for name in _BEFORE_THE_MESSAGES:
            checksum = crc32(body.fields.get(name, b"-"), checksum)
        starts, start = [], 0
        while (end := 2 * start or _SHORTEST) <= length:
            starts.append((end, checksum := crc32(data[start:end], checksum)))
            start = end
        sighting = Sighting(Conversation(checksum, length, crc32(data[start:length], checksum)))
        for start, group in reversed(starts):
            for turn in reversed(self._groups.get(group, ())):
                if (
                    turn.length <= length
                    and crc32(data[start : turn.length], group) == turn.checksum
                ):
                    sighting.earlier = turn
                    sighting.added = b"[" + bytes(data[turn.length :]).lstrip().removeprefix(b",")
                    return sighting
        return sighting

    def remember(self, sighting: Sighting) -> None:
        """A turn takes the place of the one that it extends."""
        turn, earlier = sighting.turn, sighting.earlier
        if earlier and earlier in (group := self._groups.get(earlier.group, [])):
            group.remove(earlier)
        group = self._groups.pop(turn.group, [])
        self._groups[turn.group] = [*group, turn][-_MOST_IN_A_GROUP:]
        if len(self._groups) > _MOST_GROUPS:
            self._groups.popitem(last=False)
