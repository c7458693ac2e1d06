"""Rebuilds shared prefixes and sessions from the gateway's own request log, which has no text."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from gateway.errors import UsageError
from gateway.lab.workloads.base import TOOL_CALL_TOKENS, Recorded, Request, Segment, Session
from gateway.lab.workloads.sessions import COMMON, leading
from gateway.scheduling.types import Slo

MOST_MARKS, MOST_SEGMENTS = 256, 50_000_000
_Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Prefix = Annotated[list[tuple[_Whole, _Whole]], Meta(max_length=MOST_MARKS)]


@dataclass(slots=True)
class Line:
    request: Request
    session: str = ""
    # Its marks, as id, tokens, id, tokens.
    prefix: Sequence[int] = ()
    # Only if its backend reported them.
    cached: int | None = None


_KINDS = ("hastools", "streamed", "inonepiece", "canhandoff", "canmove")


def read_prefix(value: Any) -> Sequence[int]:
    """It is text where the log has been turned into CSV."""
    try:
        pairs = msgspec.json.decode(value) if isinstance(value, str) else value
        return array("q", chain(*msgspec.convert(pairs, Prefix, strict=False)))
    except (msgspec.DecodeError, RecursionError):
        raise ValueError(
            f"prefix must be a list of up to {MOST_MARKS} pairs of whole numbers, [id, tokens]"
        ) from None


def logged_slo(name: str, ttft: float, tpot: float) -> Slo:
    """A line has the SLOs that its request came to, whoever or whatever set them."""
    return Slo(name, ttft, tpot)


def of_its_kind(request: Request, values: dict[str, Any]) -> Request:
    """As the line's request could be treated. A line that does not say is a streamed chat.

    An image stands for whatever barred a hand-off, tools for whatever made an answer come in one
    piece, and a schema for whatever barred a cut.
    """
    said = {name: str(values.get(name)).lower() for name in _KINDS}
    has_tools = "true" in (said["hastools"], said["inonepiece"])
    return replace(
        request,
        tool_call_tokens=min(request.output, TOOL_CALL_TOKENS) * has_tools,
        streamed=said["streamed"] != "false",
        has_media=said["canhandoff"] == "false",
        has_schema=said["canmove"] == "false",
    )


def linked(lines: Sequence[Line]) -> list[Request]:
    """Their requests, with segments and turns. The lines are in the order of their arrival."""
    prompts, requests, segments = _Prompts(), [], 0
    numbers: dict[object, int] = {}
    turns: dict[str, int] = {}
    for index, line in enumerate(lines):
        if not (line.session or line.prefix):
            requests.append(line.request)
            continue
        # A sub-agent has its parent's id, but its prompt begins otherwise.
        family = line.session or index
        keys = family, (family, *line.prefix[:1])
        name = ".".join([str(numbers.setdefault(key, len(numbers))) for key in keys])
        turns[name] = turns.get(name, -1) + 1
        requests.append(prompts.add(line, session=name, turn=turns[name]))
        segments += len(requests[-1].segments)
        if segments > MOST_SEGMENTS:
            raise UsageError(
                f"the log's prompts repeat over {MOST_SEGMENTS:,} earlier turns; use a part of it"
            )
    return requests


class _Prompts:
    def __init__(self) -> None:
        self._names = count(COMMON + 1)
        # For each mark: a request that had it, and its place there.
        self._seen: dict[int, tuple[Request, int]] = {}

    def add(self, line: Line, session: str, turn: int) -> Request:
        request = replace(line.request, session=session, turn=turn)
        if not line.prefix:
            return request
        segments = self._repeated(line)
        if added := request.prompt - sum([length for _, length in segments]):
            segments += ((next(self._names), added),)
        request = replace(request, segments=segments, answer_segment=next(self._names), added=added)
        for mark, tokens in zip(line.prefix[::2], line.prefix[1::2], strict=True):
            if mark not in self._seen:
                self._seen[mark] = request, min(tokens, request.prompt)
        self._seen[line.prefix[-2]] = request, request.prompt
        return request

    def _repeated(self, line: Line) -> tuple[Segment, ...]:
        """Lines keep different marks, so the last one that is known decides."""
        known = next((mark for mark in line.prefix[-2::-2] if mark in self._seen), None)
        if known is None:
            return ()
        (earlier, shared), prompt = self._seen[known], line.request.prompt
        if shared < earlier.prompt or shared > prompt:
            return leading(earlier.segments, min(shared, prompt))
        # It goes on with that turn's answer, unless its backend's hit stopped short of that.
        stopped = line.cached and 0.9 * shared <= line.cached <= shared + earlier.output / 2
        if stopped or earlier.answer_segment is None or shared + earlier.output >= prompt:
            return earlier.segments
        return (*earlier.segments, (earlier.answer_segment, earlier.output))


class Logged(Recorded):
    """A request log whose lines say what their sessions were."""

    def as_recorded(self) -> list[Request]:
        requests, last = super().as_recorded(), dict[str, int]()
        for index, row in enumerate(self.rows):
            before = last.get(row.session)
            if before is not None:
                requests[index] = replace(row, follows=before, at=_think(self.rows[before], row))
            if row.session:
                last[row.session] = index
        return requests

    def sessions(self) -> list[Session]:
        """Those of several turns. Of the conversations under one id, the longest is the parent."""
        families: dict[str, dict[str, list[Request]]] = {}
        for row in self.rows:
            if row.session:
                family = families.setdefault(row.session.partition(".")[0], {})
                family.setdefault(row.session, []).append(row)
        sessions = []
        for family in families.values():
            main, *others = sorted(family.values(), key=len, reverse=True)
            if len(main) > 1:
                subagents = tuple([_subagent(main, turns) for turns in others])
                sessions.append(Session(_with_think_times(main, 0.0), subagents))
        return sessions


def _think(before: Request, turn: Request) -> float:
    return max(turn.at - before.at - before.took, 0.0)


def _with_think_times(turns: list[Request], first: float) -> tuple[Request, ...]:
    thinks = [first, *map(_think, turns, turns[1:])]
    return tuple([replace(turn, at=think) for turn, think in zip(turns, thinks, strict=True)])


def _subagent(parent: list[Request], turns: list[Request]) -> tuple[int, Session]:
    after = min(max(bisect_right(parent, turns[0].at, key=lambda t: t.at), 1), len(parent) - 1)
    return after, Session(_with_think_times(turns, _think(parent[after - 1], turns[0])))
