"""Reads recorded sessions: kv-cache-tester's files, and a compact form with one on each line.

A line is `{"tool_tokens": N, "turns": [[t, think, in, out, stop, keep, runs], ...]}`. A turn's
64-token blocks are the first `keep` of the turn before, and then `runs` of ids, as first, count,
first, count. Its `subagents` have the same form, and start at `t`, `after` so many turns.
"""

import json
import logging
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from gateway.errors import UsageError
from gateway.lab.workloads.base import Request, Segment, Session
from gateway.lab.workloads.coding_agents import COMMON_TOKENS, agent_turn
from gateway.lab.workloads.sessions import COMMON, leading, turn_count
from gateway.lab.workloads.tables import read_text
from gateway.lab.workloads.traces import MAX_TOKENS, starts_with_a_request

MOST_FILES, MOST_TURNS, MOST_SESSION_TURNS = 10_000, 500_000, 5_000
MOST_BLOCKS = 5_000_000
_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_LIST_OF_TURNS = re.compile(r'"(requests|turns)"\s*:\s*\[\s*[\[{\]]')
_BETWEEN = re.compile(r"[\s\ufeff]*")

log = logging.getLogger(__name__)

_Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
_Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]


class _Entry(Struct):
    """A turn, or a sub-agent with turns of its own."""

    t: _Seconds = 0.0
    prompt: _Tokens | None = field(name="in", default=None)
    out: _Tokens | None = None
    hash_ids: list[int] | None = None
    think_time: _Seconds | None = None
    api_time: _Seconds | None = None
    requests: "list[_Entry] | None" = None


class _File(Struct):
    requests: list[_Entry]
    block_size: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 64
    tool_tokens: _Tokens = 0


class _Compact(Struct):
    # Its time, think time, tokens in and out, and why it stopped; then its blocks: how many of the
    # last turn's it keeps, and runs of ids as first, count, first, count.
    turns: list[tuple[_Seconds, _Seconds | None, _Tokens, _Tokens, Any, _Tokens, list[_Tokens]]]
    tool_tokens: _Tokens = 0
    subagents: "list[_Compact]" = []
    after: _Tokens = 0
    t: _Seconds = 0.0

    def entries(self) -> list[_Entry]:
        entries, ids, size = [], list[int](), 0
        for t, think, prompt, out, _, keep, runs in self.turns:
            size += keep + sum(runs[1::2])
            if len(runs) % 2 or keep + sum(runs[1::2]) > prompt or size > 10 * MOST_BLOCKS:
                raise ValueError(f"the turn at {t:g} s has runs of blocks that do not fit it")
            ids = ids[:keep]
            for first, blocks in zip(runs[::2], runs[1::2], strict=True):
                ids += range(first, first + blocks)
            entries.append(_Entry(t, prompt, out, ids, think))
        for sub in reversed(self.subagents):
            entries.insert(sub.after, _Entry(sub.t, requests=sub.entries()))
        return entries


def holds_sessions(text: str) -> bool:
    """A trace's row may have a list of turns too, but it has counts of its own."""
    head = text[:100_000]
    return bool(_LIST_OF_TURNS.search(head)) and not starts_with_a_request(head)


def read_sessions(path: Path, text: str | None = None) -> list[Session]:
    """From a folder, in the order of its files' names, or from one file, whose `text` it may be."""
    sessions: list[Session] = []
    names, turns, recorded = count(COMMON + 1), 0, 0
    for file in _files(path) if path.is_dir() else [path]:
        for number, values in enumerate(_objects(file, text or read_text(file)), 1):
            try:
                found = _session(values)
                common = min(found.tool_tokens, COMMON_TOKENS)
                session = _playable(_Builder(found, names).session(found.requests, common))
                recorded += _turns_in(found.requests)
            except (ValueError, RecursionError) as error:
                where = f"{file}, session {number}" if number > 1 else file
                raise UsageError(f"{where}: {error}") from None
            if session.turns:
                sessions.append(session)
                turns += turn_count([session])
            if turns > MOST_TURNS:
                raise UsageError(f"{path} has over {MOST_TURNS:,} turns; use a part of it")
    if not sessions:
        raise UsageError(f"{path} has no session with a turn")
    if recorded > turns:
        message = "%s: left out turns with no input, or whose parent has under two turns: %d"
        log.warning(message, path, recorded - turns)
    return sessions


def _files(folder: Path) -> list[Path]:
    try:
        files = sorted(
            file
            for file in folder.iterdir()
            if file.name.lower().endswith(_SUFFIXES) and file.name[0] != "." and file.is_file()
        )
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None
    if not 0 < len(files) <= MOST_FILES:
        raise UsageError(
            f"{folder} has {len(files):,} .json files; it needs 1 to {MOST_FILES:,} session files"
        )
    return files


def _objects(path: Path, text: str) -> Iterator[Any]:
    """One object, an array of them, or several in a row."""
    decoder, place = json.JSONDecoder(), 0
    while (space := _BETWEEN.match(text, place)) and space.end() < len(text):
        try:
            value, place = decoder.raw_decode(text, space.end())
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
        except (RecursionError, ValueError):
            raise UsageError(f"{path} is nested too deeply, or has too long a number") from None
        yield from value if isinstance(value, list) else [value]
    if not place:
        raise UsageError(f"{path} is empty")


def _session(values: Any) -> _File:
    if not isinstance(values, dict) or not values.keys() & {"requests", "turns"}:
        raise ValueError('not a session, which is an object with a list of "requests"')
    if "requests" in values:
        return msgspec.convert(values, _File, strict=False)
    compact = msgspec.convert(values, _Compact, strict=False)
    return _File(compact.entries(), tool_tokens=compact.tool_tokens)


def _turns_in(entries: Sequence[_Entry]) -> int:
    return sum([1 if entry.requests is None else _turns_in(entry.requests) for entry in entries])


def _playable(session: Session) -> Session:
    """A sub-agent starts beside one of its parent's later turns, so the last is the latest."""
    last = len(session.turns) - 1
    subagents = [(min(after, last), sub) for after, sub in session.subagents if last > 0]
    return Session(session.turns, tuple(subagents))


class _Builder:
    """Turns block hashes, which are local to a file, into segments: one for what each turn adds."""

    def __init__(self, file: _File, names: Iterator[int]) -> None:
        self._block_size, self._names, self._turns = file.block_size, names, 0
        # The turn that first had each block, and how many blocks that turn had.
        self._first: dict[int, tuple[Request, int]] = {}

    def session(self, entries: Sequence[_Entry], common: int = 0, pause: float = 0.0) -> Session:
        turns: list[Request] = []
        subagents: list[tuple[int, Session]] = []
        last: _Entry | None = None
        for index, entry in enumerate(entries):
            if entry.requests is not None:
                sub = self.session(entry.requests, pause=_delay(entry, entries[index:]))
                own = [sub, *(deeper for _, deeper in sub.subagents)]
                subagents += [(max(len(turns), 1), Session(s.turns)) for s in own if s.turns]
            elif entry.prompt is None or entry.out is None or entry.hash_ids is None:
                raise ValueError(f'request {index + 1} needs "in", "out" and "hash_ids"')
            elif entry.prompt:
                segments, added = self._segments(entry.prompt, entry.hash_ids, common)
                think = _think(last, entry) if last else pause
                turns.append(agent_turn(segments, max(entry.out, 1), think, added))
                self._remember(turns[-1], entry.hash_ids)
                last, common = entry, 0
        return Session(tuple(turns), tuple(subagents))

    def _known(self, ids: list[int]) -> int:
        # A hash stands for everything before it too, so the known ones are a leading run.
        return bisect_left(ids, True, key=lambda block: block not in self._first)

    def _segments(
        self, prompt: int, ids: list[int], common: int
    ) -> tuple[tuple[Segment, ...], int]:
        segments: tuple[Segment, ...] = ()
        shared = 0
        if known := self._known(ids):
            earlier, blocks = self._first[ids[known - 1]]
            # The tokens after a prompt's last full block have no hash, and are taken to recur.
            shared = earlier.prompt if known >= blocks else known * self._block_size
            shared = min(shared, earlier.prompt, prompt)
            whole = shared == earlier.prompt
            segments = earlier.segments if whole else leading(earlier.segments, shared)
        elif common:
            shared = min(common, prompt)
            segments = ((COMMON, shared),)
        if shared < prompt:
            segments += ((next(self._names), prompt - shared),)
        return segments, prompt - shared

    def _remember(self, turn: Request, ids: list[int]) -> None:
        self._first |= dict.fromkeys(ids[self._known(ids) :], (turn, len(ids)))
        self._turns += 1
        if self._turns > MOST_SESSION_TURNS or len(self._first) > MOST_BLOCKS:
            raise ValueError(
                f"a session has at most {MOST_SESSION_TURNS:,} turns and {MOST_BLOCKS:,} blocks"
            )


def _think(last: _Entry, entry: _Entry) -> float:
    if entry.think_time is not None:
        return max(entry.think_time, 0.0)
    return max(entry.t - last.t - (last.api_time or 0.0), 0.0)


def _delay(subagent: _Entry, later: Sequence[_Entry]) -> float:
    """From the end of its parent's last answer, which the parent's next turn shows."""
    turn = next((entry for entry in later if entry.requests is None), None)
    return max(subagent.t - (turn.t - (turn.think_time or 0.0)), 0.0) if turn else 0.0
