"""Sessions, whose turns each wait for the one before, and a closed loop that keeps N alive."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count
from random import Random
from statistics import fmean

from gateway.errors import UsageError
from gateway.lab.workloads.base import Request, Segment, Session, Workload

# The name of a segment that every session may open with, such as a client's tools.
COMMON = 0
# Someone who has been away for longer is not counted as a live session.
LONGEST_THINK = 300.0


class SessionWorkload(Workload):
    """Its rate follows from how many are alive and how fast they are served."""

    def __init__(self, name: str, sessions: Sequence[Session]) -> None:
        self.name, self._sessions = name, sessions

    def sessions(self) -> Sequence[Session]:
        return self._sessions

    def sample(self, rate: float, count: int, seed: int) -> list[Request]:
        raise UsageError(
            f"{self.name} is made of sessions, so it has no rate: say how many are alive at once, "
            "as in --sessions 32"
        )


class Loop:
    """Each of `live` places plays one session after another; the same ones whatever serves them.

    A request's `at` is its pause: from the start of the run, or from the end of the one before.
    """

    def __init__(self, sessions: Sequence[Session], live: int, seed: int, ramp: float) -> None:
        """The places join over the first `ramp` seconds."""
        self._sessions, self._segment_names, self._numbers = sessions, count(1), count(1)
        users = Counter(name for session in sessions for name in session.segment_names)
        common = [COMMON, *(name for name, used in users.items() if used > 1)]
        self._common = dict(zip(common, self._segment_names, strict=False))
        self._live, self._seed, self._ramp = live, seed, ramp
        self._going: dict[str, Iterator[list[Request]]] = {}
        # A new session follows the last after an ordinary pause.
        pauses = sorted(turn.at for session in sessions for turn in session.turns[1:])
        self._pause = max(pauses[len(pauses) // 2] if pauses else 0.0, 0.1)

    def start(self) -> list[Request]:
        lengths = [sum(turn.at + self._pause for turn in s.turns) for s in self._sessions]
        weights = list(accumulate(lengths))
        places = [Random(f"{self._seed} {place}") for place in range(self._live)]
        return [next(self._place(random, weights))[0] for random in places]

    def after(self, request: Request) -> list[Request]:
        """What follows a turn that has ended, whether it was served or not."""
        return next(self._going.pop(request.session, iter(())), [])

    def has_ended(self, session: str) -> bool:
        return session not in self._going

    def _place(self, random: Random, weights: list[float]) -> Iterator[list[Request]]:
        def plays() -> Iterator[list[Request]]:
            # It joins a session in progress, so that the mix is the steady one from the start.
            session = random.choices(self._sessions, cum_weights=weights)[0]
            skip, pause = random.randrange(len(session.turns)), random.uniform(0, self._ramp)
            while True:
                play = _Play(self._common, self._segment_names)
                yield from self._play(session, play, pause, skip)
                session, skip, pause = random.choice(self._sessions), 0, self._pause

        return self._followed(plays())

    def _followed(self, steps: Iterator[list[Request]]) -> Iterator[list[Request]]:
        """The first request of each step is the one whose end brings the next step."""

        def noted(requests: list[Request]) -> list[Request]:
            self._going[requests[0].session] = followed
            return requests

        followed = map(noted, steps)
        return followed

    def _play(
        self, session: Session, play: "_Play", pause: float, skip: int = 0
    ) -> Iterator[list[Request]]:
        name = f"session-{next(self._numbers)}"
        for index in range(skip, len(session.turns)):
            turn = _turn(session.turns[index], name, index - skip, play)
            subagents = [
                next(self._followed(self._play(sub, play, sub.turns[0].at)))[0]
                for after, sub in session.subagents
                if after == index > skip
            ]
            yield [turn if turn.turn else replace(turn, at=pause), *subagents]


class _Play(dict[int, int]):
    """Renames a session's segments, so that playing it again finds only common ones cached."""

    def __init__(self, common: dict[int, int], fresh: Iterator[int]) -> None:
        super().__init__()
        self._common, self._fresh = common, fresh

    def __missing__(self, name: int) -> int:
        self[name] = self._common[name] if name in self._common else next(self._fresh)
        return self[name]


def _turn(turn: Request, session: str, place: int, play: _Play) -> Request:
    answer = turn.answer_segment
    return replace(
        turn,
        segments=tuple([(play[name], length) for name, length in turn.segments]),
        answer_segment=None if answer is None else play[answer],
        follows=None,
        session=session,
        turn=place,
        added=turn.added if place else None,
    )


def leading(segments: Sequence[Segment], tokens: int) -> tuple[Segment, ...]:
    """The segments of a prompt's first so many tokens."""
    kept = []
    for name, length in segments:
        if tokens <= 0:
            break
        kept.append((name, min(length, tokens)))
        tokens -= length
    return tuple(kept)


def fitted(
    sessions: Sequence[Session], longest: float, longest_think: float = LONGEST_THINK
) -> list[Session]:
    """Each ends before its first turn of over `longest` tokens, and its long pauses are cut."""

    def fit(session: Session) -> Session:
        turns = []
        for turn in session.turns:
            if turn.prompt + turn.output > longest:
                break
            turns.append(replace(turn, at=longest_think) if turn.at > longest_think else turn)
        subagents = [(after, fit(sub)) for after, sub in session.subagents]
        return Session(tuple(turns), tuple([pair for pair in subagents if pair[1].turns]))

    if found := [session for session in map(fit, sessions) if session.turns]:
        return found
    raise UsageError(f"every session starts with more than the {longest:,.0f} tokens that fit")


def turn_count(sessions: Sequence[Session]) -> int:
    return sum([len(s.turns) + turn_count([sub for _, sub in s.subagents]) for s in sessions])


def cut_warnings(sessions: Sequence[Session], longest: float) -> list[str]:
    share = 1 - turn_count(fitted(sessions, longest)) / turn_count(sessions)
    if share < 0.005:
        return []
    return [
        f"A session ends where it outgrows the {longest:,.0f} tokens that fit, which leaves out "
        f"{share:.0%} of the turns."
    ]


def mean_prompt(sessions: Sequence[Session]) -> float:
    return fmean([turn.prompt for session in sessions for turn in session.turns])
