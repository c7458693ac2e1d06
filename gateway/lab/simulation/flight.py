"""One simulated request: what the engines know, beside the job that the scheduler sees."""

from math import inf

from msgspec.structs import replace

from gateway.lab.engine import Sequence
from gateway.lab.outcomes import Outcome
from gateway.lab.workloads.base import Request
from gateway.scheduling.decisions import Start
from gateway.scheduling.job import Job, JobSpec
from gateway.scheduling.types import PrefixMark

BLOCK_SIZE = 32
# As in `prompts.prefixes`, at four bytes to a token and one message to a segment.
_TOKENS_PER_MARK, _CLOSE_MARKS, _DOUBLING_BITS, _LAST_MESSAGES = 256, 1024, 7, 32


class Flight:
    def __init__(
        self, index: int, request: Request, now: float, block_size: int, session: str
    ) -> None:
        self.index, self.request, self._block_size = index, request, block_size
        self.job = Job(index, now, _describe(request, session))
        self.output = request.output
        self.sequence: Sequence[Flight] | None = None
        # Where that leg was sent.
        self.backend = ""
        self.exporting = False
        # The prefill that waits while this leg exports its prefix.
        self.pulling: Start | None = None
        self.cached: int | None = None
        self.slice_end: int | None = None
        # The leg whose KV this one is importing, and the backend that holds it.
        self.lease: tuple[str, Sequence[Flight]] | None = None
        self._blocks: list[int] = []

    def outcome(self, now: float, error: str | None = None) -> Outcome:
        job = self.job
        outcome = Outcome(self.request, error=error, arrived=job.arrived, ended=now)
        outcome.ttft, outcome.cached = inf if job.ttft is None else job.ttft, self.cached
        outcome.allowance = job.turn.allowance
        if not error:
            outcome.tpot, outcome.stall = job.tpot or 0.0, job.stall
            outcome.end_to_end = now - job.arrived
        return outcome

    def found_cached(self, tokens: int | None) -> None:
        """Only its first leg counts: a later slice finds what the earlier ones computed."""
        if self.cached is None:
            self.cached = tokens

    def blocks(self, count: int) -> list[int]:
        if not self.request.segments:
            first = -(self.index + 1) << 24
            return list(range(first, first + count))
        if not self._blocks:
            self._blocks = self._name_blocks()
        return self._blocks[:count]

    def _name_blocks(self) -> list[int]:
        """A block takes its name from the segment that holds its last token."""
        request, own = self.request, -(self.index + 1)
        shared = sum(length for _, length in request.segments)
        answer = own if request.answer_segment is None else request.answer_segment
        rest = (own, request.prompt - shared), (answer, request.output + 2 * self._block_size)
        names: list[int] = []
        end = 0
        for name, length in (*request.segments, *rest):
            end += length
            names += range((name << 24) + len(names), (name << 24) + end // self._block_size)
        return names


def _describe(request: Request, session: str) -> JobSpec:
    plain = not request.tool_call_tokens
    spec = JobSpec(request.prompt, request.slo, _marks(request), "", request.tenant, session)
    return replace(spec, keeps_first_token=plain, can_slice=plain, can_pull=True)


def _marks(request: Request) -> list[PrefixMark]:
    """What the gateway would hash from this prompt's text."""
    marks: list[PrefixMark] = []
    last_ends, start = [], 0
    for name, length in request.segments:
        base, end = name << 24, start + length
        if room := max(_CLOSE_MARKS - len(marks), 0):
            close = [*range(start + _TOKENS_PER_MARK, end, _TOKENS_PER_MARK), end][:room]
            marks += [(base + place, place) for place in close]
            start = close[-1]
        while start < end:
            stride = max(_TOKENS_PER_MARK, 1 << max(start.bit_length() - 1 - _DOUBLING_BITS, 0))
            if (start := (start // stride + 1) * stride) <= end:
                marks.append((base + start, start))
            else:
                last_ends.append((base + end, end))
        start = end
    return sorted(marks + last_ends[-_LAST_MESSAGES:], key=lambda m: m[1]) if last_ends else marks
