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
from gateway.dashboard.names import fit

PAGE, LONGEST_TEXT = 20, 256
# A shorter start of an id would match random ids, as the name "ada" does.
_SHORTEST_START = 8
# Streams get a turn after this many have been looked at.
_AT_ONCE = 500

_Time = Annotated[float, msgspec.Meta(ge=0)]
# Gives the opaque id of a tenant's session, from its client's name for it.
SessionId = Callable[[str, str], str]


class Query(msgspec.Struct):
    text: Annotated[str, msgspec.Meta(max_length=LONGEST_TEXT)] = ""
    results: frozenset[Result] = frozenset(Result)
    # It was alive at some moment between these two.
    since: _Time = 0.0
    until: _Time = inf
    # The timestamp and number of the last row of the page before.
    before: _Time = inf
    before_number: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 0


class Found(msgspec.Struct):
    """The counts are of all that match best, on any page."""

    # The words of the text that they match only in part.
    words_in_part: int
    # Those that match, however well.
    matches: int
    results: dict[str, int]
    causes: dict[str, int]
    # Those on this page and the older ones.
    from_here: int
    rows: list[dict[str, Any]]


async def search(entries: Iterable[Entry], query: Query, session_id: SessionId) -> Found:
    best, matches, from_here = LONGEST_TEXT, 0, 0
    results, causes = Counter[str](), Counter[str]()
    page: list[Entry] = []
    rest, cursor = iter(entries), (query.before, query.before_number)
    words_in_part = _matcher(query.text, session_id)
    while some := list(islice(rest, _AT_ONCE)):
        fits = [(n, entry) for entry in some if (n := words_in_part(entry)) is not None]
        # Whatever the time and result, so that a day with none of alice's does not list malice's.
        if (fewest := min([n for n, _ in fits], default=LONGEST_TEXT)) < best:
            best, from_here = fewest, 0
            results, causes, page = Counter(), Counter(), []
        fits = [(n, entry) for n, entry in fits if _is_within(entry, query)]
        matches += len(fits)
        found = [entry for n, entry in fits if n == best]
        results.update([entry.result for entry in found])
        causes.update([entry.cause for entry in found if entry.cause])
        # Entries sort by their arrival, and then their number.
        older = [entry for entry in found if (entry.arrived, entry.number) < cursor]
        from_here += len(older)
        page = sorted(page + older)[-PAGE:]
        await asyncio.sleep(0)
    rows = [entry.row() for entry in reversed(page)]
    return Found(best, matches, results, causes, from_here, rows)


def first_page(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return nlargest(PAGE, rows, key=lambda row: (row["timestamp"], row["number"]))


def _is_within(entry: Entry, query: Query) -> bool:
    return (
        entry.result in query.results
        and entry.arrived <= query.until
        and entry.ended >= query.since
    )


def _matcher(text: str, session_id: SessionId) -> Callable[[Entry], int | None]:
    """The text is an id, which is an exact match, or its words are among a request's names."""
    if not text:
        return lambda _: 0
    start = f"\n{text.casefold()}" + ("\n" if len(text) < _SHORTEST_START else "")
    as_session, in_names = cache(lambda tenant: session_id(tenant, text)), fit(text)
    return lambda entry: (
        0
        if start in entry.ids or entry.session == as_session(entry.tenant)
        else in_names(entry.names)
    )
