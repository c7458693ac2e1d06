"""One simulated request: what the engines know, beside the job that the scheduler sees."""

from gateway.lab.engine import Sequence
from gateway.lab.workloads.base import Request
from gateway.scheduling.job import Job
from gateway.scheduling.types import PrefixMark

BLOCK_SIZE = 32
_TOKENS_PER_MARK = 256


class Flight:
    def __init__(self, index: int, request: Request, now: float) -> None:
        self.index, self.request = index, request
        self.job = Job(index, now, request.prompt, request.slo, _marks(request))
        self.job.keeps_first_token = self.job.can_slice = not request.tool_call_tokens
        self.job.tenant = request.tenant
        self.output = request.output
        self.sequence: Sequence[Flight] | None = None
        self.exporting = False
        self.slice_end: int | None = None
        # The leg whose KV this one is importing, and the backend that holds it.
        self.lease: tuple[str, Sequence[Flight]] | None = None
        self._blocks: list[int] = []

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
        rest = (own, request.prompt - shared), (answer, request.output + 2 * BLOCK_SIZE)
        names: list[int] = []
        end = 0
        for name, length in (*request.segments, *rest):
            end += length
            names += range((name << 24) + len(names), (name << 24) + end // BLOCK_SIZE)
        return names


def _marks(request: Request) -> list[PrefixMark]:
    """What the gateway would hash from this prompt's text."""
    marks, start = [], 0
    for name, length in request.segments:
        ends = [*range(start + _TOKENS_PER_MARK, start + length, _TOKENS_PER_MARK), start + length]
        marks += [((name << 24) + end, end) for end in ends]
        start += length
    return marks
