"""Reports a request's steps to the trace and the metrics, and sums them up as a record."""

from time import monotonic

from gateway.backends.faults import Fault
from gateway.errors import CLIENT_LEFT, NOT_SUPPORTED
from gateway.prompts.counting import Count
from gateway.scheduling.decisions import Landing, Move, Start
from gateway.scheduling.job import Job, Stage
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord, milliseconds
from gateway.telemetry.spans import RequestTrace


class Reporter:
    def __init__(self, job: Job, count: Count, trace: RequestTrace, metrics: Metrics) -> None:
        self.trace = trace
        self.job, self._metrics = job, metrics
        self._queued = monotonic()
        self._started: float | None = None
        self._prefilled: float | None = None
        self._guarded: bool | None = None
        # What the next token ends: "prefill", "hand-off" or a move's reason; and since when.
        self._awaiting: str | None = None
        self._since = self._predicted = 0.0
        self._slices = 0
        # The reason for a move whose way its new backend has yet to show.
        self._resumes_for = ""
        self.can_be_redone = False
        # An export gives a token, so a move with KV is two pauses, of which the longer counts.
        self._first_pause = 0.0
        metrics.count(metrics.counts, count.method)
        trace.note(prompt_tokens=count.tokens, method=count.method)
        trace.phase("queue")

    def started(self, start: Start, reason: str) -> None:
        """`reason` is why it has left its last backend, if it has."""
        job = self.job
        self._leave_queue(start)
        placement = "hand_off" if start.hand_off else "pin"
        if start.slice_end:
            self._metrics.slices.inc()
            # One span for them all, since a long prompt may take hundreds.
            if self.trace.phases[-1].name != "slices":
                self.trace.phase("slices", reason=start.reason)
            self._slices += 1
            self.trace.note(count=self._slices, tokens=start.slice_end)
        elif job.generated:
            self._resumes_for = reason
            self._await(reason, start.predicted_seconds)
            name = "failover" if reason == "failover" else "migration"
            self.trace.phase(name, reason=reason, tokens=job.generated)
        else:
            if reason == "drain":
                self._metrics.moves.labels(reason, "redo").inc()
            self._metrics.count(self._metrics.placements, placement, start.placement_reason)
            self._await("prefill", start.predicted_seconds)
            self.trace.phase("prefill", reason=start.reason, placement=placement)
            self.trace.note(placement_reason=start.placement_reason)
            if not (job.spec.observed or start.hand_off):
                self.trace.note(with_decode=True)
        self.trace.note(backend=start.backend, predicted_ms=milliseconds(start.predicted_seconds))

    def paused(self) -> None:
        self.trace.phase("queue")

    def pulling(self, start: Start) -> None:
        """Its prefix is being fetched. `pulled` follows, and then `started`."""
        self._leave_queue(start)
        self.trace.phase("pull", source=start.pull_from, backend=start.backend)
        self.trace.note(tokens=start.pull_tokens)

    def pulled(self, outcome: str) -> None:
        self._metrics.count(self._metrics.pulls, outcome)
        self.trace.note(pull=outcome)

    def moved(self, move: Move, source: str) -> None:
        way = "kv" if move.with_kv else "recompute"
        self._metrics.moves.labels(move.reason, way).inc()
        self._await(move.reason, move.predicted_pause)
        self._since = self.job.last_token or self._since
        self.trace.phase("migration", reason=move.reason, way=way, tokens=self.job.generated)
        predicted = milliseconds(move.predicted_pause)
        self.trace.note(source=source, backend=move.target, predicted_ms=predicted)

    def landing(self, landing: Landing, source: str) -> None:
        if self._awaiting == "prefill":
            self._arrive()
            self._await("hand-off", landing.predicted_pause)
            self.trace.phase("hand-off", reason=landing.reason, source=source)
            token = "sent" if self.job.generated else "dropped"
            self.trace.note(first_token=token, predicted_ms=milliseconds(landing.predicted_pause))
            if not self.job.spec.observed:
                self.trace.note(with_decode=True)
            if landing.backend == source:
                self._metrics.handoffs.labels("in_place").inc()
                self._awaiting = "in_place"
        elif (token_came := self.job.last_token) > self._since:
            self._first_pause, self._since = token_came - self._since, token_came
        self.trace.note(backend=landing.backend)

    def resumed(self, is_redo: bool) -> None:
        if self._resumes_for:
            way = "redo" if is_redo else "recompute"
            self._metrics.moves.labels(self._resumes_for, way).inc()
            self.trace.note(way=way)
        self._resumes_for = ""

    def redoing(self, is_forced: bool) -> None:
        self.trace.note(redo="forced" if is_forced else "replayed")

    def decoding(self) -> None:
        """The first token of a leg that runs on."""
        if self._awaiting == "hand-off":
            self._metrics.handoffs.labels("transferred").inc()
        self._arrive()
        self.trace.phase("decode", backend=self.job.backend)

    def faulted(self, fault: Fault, backend: str) -> None:
        if self._awaiting == "hand-off":
            self._metrics.handoffs.labels("failed").inc()
        self._awaiting = None
        self._metrics.faults.labels(backend, fault).inc()
        self.trace.fault(fault, self.job.last_token)
        # An import that fails on a backend which still answers may be the fault of either end.
        if self.job.stage is not Stage.LANDING or fault in (Fault.UNREACHABLE, Fault.LOST):
            self.trace.note(failed_backend=backend)

    def stayed(self, why_uncut: str | None) -> None:
        if why_uncut:
            self.trace.note(not_cut_because=why_uncut)

    def server_timing(self) -> str:
        now = monotonic()
        marks = (self.job.arrived, self._queued, self._started or now, self._prefilled or now)
        spans = zip(("tokenize", "queue", "prefill"), marks, marks[1:], strict=False)
        return ", ".join([f"{name};dur={(end - start) * 1000:.1f}" for name, start, end in spans])

    def sum_up(self, record: RequestRecord) -> None:
        """Adds what the scheduler knows. While the request runs, its `status` is 0."""
        job, now, status, spec = self.job, monotonic(), record.status, self.job.spec
        if status == 200:
            record.outcome = "met" if job.met_slo else "missed"
        elif status == 429 or (status >= 500 and status != NOT_SUPPORTED):
            record.outcome = "failed"
        elif status == CLIENT_LEFT and job.is_late(now):
            record.outcome = "missed"
        elif not (status or job.started) and job.is_late(now):
            record.cause = job.wait.mostly_held_by(now - self._queued)
        record.ttft_slo_ms = milliseconds(job.ttft_slo)
        record.tpot_slo_ms = milliseconds(job.slo.tpot)
        if spec.observed:
            record.ttft_ms, record.tpot_ms = milliseconds(job.ttft), milliseconds(job.tpot)
        elif job.started and status == 200:
            first_token = min(self._since + self._predicted, job.last_token)
            record.predicted_ttft_ms = milliseconds(first_token - job.arrived)
        record.stall_ms = round(job.stall * 1000, 2)
        record.stall_limit_met = job.stall <= job.slo.stall
        record.queue_ms = round(((self._started or now) - self._queued) * 1000, 2)
        record.input_tokens, record.output_tokens = job.prompt_tokens, job.generated
        record.added_tokens = min(job.turn.added_tokens, job.prompt_tokens)
        record.cached_tokens = min(job.hit.tokens, job.prompt_tokens)
        record.cached_is_reported, record.cold = job.hit.is_reported, job.hit.why_cold or None
        record.guarded, record.in_one_piece = self._guarded, not spec.observed
        record.can_move, record.can_hand_off = spec.can_move, spec.can_hand_off
        record.resumable = spec.can_move or self.can_be_redone or not (spec.streamed or spec.bound)

    def _leave_queue(self, start: Start) -> None:
        if self._started is None:
            self._started, self._guarded, job = monotonic(), start.guarded, self.job
            slack = milliseconds(job.deadline - self._started - start.predicted_seconds)
            self.trace.note(reason=start.reason, demoted=job.wait.demoted, ttft_slack_ms=slack)

    def _await(self, what: str, predicted: float) -> None:
        self._awaiting, self._since, self._predicted = what, monotonic(), predicted
        self._first_pause = 0.0

    def _arrive(self) -> None:
        now = monotonic()
        seconds = max(now - self._since, self._first_pause)
        if self._awaiting == "prefill":
            self._prefilled = now
            if self.job.spec.observed:
                self._metrics.prediction.observe(seconds / self._predicted)
        elif self._awaiting and self.job.spec.observed:
            self._metrics.pause.labels(self._awaiting).observe(seconds)
        self.trace.note(actual_ms=milliseconds(seconds))
        self._awaiting = None
