"""Finds requests by who sent them, when, and how they ended."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from heapq import nlargest
from itertools import islice
from math import inf
from typing import Annotated, Any

import msgspec

from gateway.dashboard.entries import Entry, Result

PAGE = 20
# A shorter start of an id would match random ids, as the name "ada" does.
_SHORTEST_START = 8
# Streams get a turn after this many have been looked at.
_AT_ONCE = 500

_Time = Annotated[float, msgspec.Meta(ge=0)]
# Gives the opaque id of a tenant's session, from its client's name for it.
SessionId = Callable[[str, str], str]


class Query(msgspec.Struct):
    text: Annotated[str, msgspec.Meta(max_length=256)] = ""
    results: frozenset[Result] = frozenset(Result)
    # It was alive at some moment between these two.
    since: _Time = 0.0
    until: _Time = inf
    # The timestamp and number of the last row of the page before.
    before: _Time = inf
    before_number: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 0


class Found(msgspec.Struct):
    """The counts are of all that match, on any page."""

    results: dict[str, int]
    causes: dict[str, int]
    # Those on this page and the older ones.
    from_here: int
    rows: list[dict[str, Any]]


async def search(entries: Iterable[Entry], query: Query, session_id: SessionId) -> Found:
    results, causes = Counter[str](), Counter[str]()
    page: list[Entry] = []
    from_here, rest = 0, iter(entries)
    matches, cursor = _matcher(query.text, session_id), (query.before, query.before_number)
    while some := list(islice(rest, _AT_ONCE)):
        found = [
            entry
            for entry in some
            if entry.result in query.results
            and entry.arrived <= query.until
            and entry.ended >= query.since
            and (not query.text or matches(entry))
        ]
        results.update([entry.result for entry in found])
        causes.update([entry.cause for entry in found if entry.cause])
        # Entries sort by their arrival, and then their number.
        older = [entry for entry in found if (entry.arrived, entry.number) < cursor]
        from_here += len(older)
        page = sorted(page + older)[-PAGE:]
        await asyncio.sleep(0)
    return Found(results, causes, from_here, [entry.row() for entry in reversed(page)])


def first_page(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return nlargest(PAGE, rows, key=lambda row: (row["timestamp"], row["number"]))


def _matcher(text: str, session_id: SessionId) -> Callable[[Entry], bool]:
    """The text is an id, or each of its words is part of a name."""
    words, start = text.casefold().split(), f"\n{text.casefold()}"
    start += "\n" if len(text) < _SHORTEST_START else ""
    as_session = cache(lambda tenant: session_id(tenant, text))
    return lambda entry: (
        start in entry.ids
        or all(map(entry.names.__contains__, words))
        or entry.session == as_session(entry.tenant)
    )
