"""One simulated request: what the engines know, beside the job that the scheduler sees."""

from math import inf

from gateway.lab.engine import Sequence
from gateway.lab.outcomes import Outcome
from gateway.lab.simulation.samples import spec_of
from gateway.lab.workloads.base import Request
from gateway.scheduling.decisions import Start
from gateway.scheduling.job import Job

BLOCK_SIZE = 64


class Flight:
    def __init__(
        self, index: int, request: Request, now: float, block_size: int, session: str
    ) -> None:
        self.index, self.request, self._block_size = index, request, block_size
        self.job = Job(index, now, spec_of(request, session))
        self.is_observed = self.job.spec.observed
        # The tokens that its engines have yet to produce, and when they gave the first.
        self.left, self.first_token = request.output, inf
        self.sequence: Sequence[Flight] | None = None
        # Where that leg was sent.
        self.backend = ""
        self.exporting = self.drops_token = False
        # The prefill that waits while this leg exports its prefix.
        self.pulling: Start | None = None
        self.cached: int | None = None
        self.slice_end: int | None = None
        self.was_sliced = False
        # The leg whose KV this one is importing, and the backend that holds it.
        self.lease: tuple[str, Sequence[Flight]] | None = None
        self._blocks: list[int] = []

    def outcome(self, now: float, error: str | None = None) -> Outcome:
        job = self.job
        outcome = Outcome(self.request, error=error, arrived=job.arrived, ended=now)
        outcome.ttft, outcome.cached = self.first_token - job.arrived, self.cached
        outcome.allowance = self.request.slo.ttft_per_1k * job.turn.added_tokens / 1000
        if not error:
            outcome.tpot = (now - self.first_token) / max(self.request.output - 1, 1)
            outcome.stall, outcome.end_to_end = job.stall, now - job.arrived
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
