"""Says where the time of a request that missed its SLOs went, and names the main cause."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.backends.faults import Fault
from gateway.scheduling.job import Job
from gateway.scheduling.snapshot import IdleTimes
from gateway.telemetry.record import RequestRecord, milliseconds
from gateway.telemetry.spans import Phase

_PARTS = ("intake", "queue", "prefill", "move", "decode", "failed_legs")
_PART_OF = {
    "tokenize": "intake",
    "queue": "queue",
    **dict.fromkeys(("pull", "slices", "prefill"), "prefill"),
    **dict.fromkeys(("hand-off", "migration", "failover"), "move"),
    "decode": "decode",
}
# A leg that ends in one of these does not show that its backend is unwell.
_NOT_A_FAULT = {Fault.BUSY: "capacity", Fault.NO_RESOURCES: "gateway"}
# A prefill that took this many times an idle backend's time was slow, however long its prompt.
_SLOW = 2.0


@dataclass(slots=True)
class Miss:
    """A request that was queued, and has missed its SLOs or failed."""

    record: RequestRecord
    job: Job
    phases: Sequence[Phase]
    idle: IdleTimes
    # Its client has at some time been too slow for its answer.
    has_lagged: bool

    def explain(self) -> None:
        """Fills in the record's `cause`, and the fields that go with it."""
        record, job = self.record, self.job
        spent = self._spent(job.arrived + record.duration_ms / 1000)
        record.spent_ms = {part: round(seconds * 1000, 2) for part, seconds in spent.items()}
        if record.outcome == "failed":
            record.cause = self._why_it_failed(spent)
        elif job.spec.observed and job.first_token is not None:
            before = self._spent(job.first_token)
            record.cause = (
                self._why_it_was_slow(before, spent)
                if job.met_ttft
                else self._why_it_was_late(before)
            )
        else:
            record.cause = self._why_it_was_late(spent)

    def _why_it_failed(self, spent: dict[str, float]) -> str:
        """An error is put down to why it was given, however little time that took."""
        record, job = self.record, self.job
        faults = {phase.attributes["fault"] for phase in self.phases if phase.failed is not None}
        has_waited = record.duration_ms >= round(1000 * job.slo.longest_queued, 2)
        if record.error_code == "no_backend" and faults <= {Fault.UNREACHABLE}:
            return "no_backend"
        if faults and record.error_code not in ("shutting_down", "internal", "queue_timeout"):
            return self._last_fault()
        if record.error_code == "queue_timeout" and has_waited:
            return job.wait.mostly_held_by(spent["queue"])
        if record.status == 429 and job.wait.mostly_held_by(spent["queue"]) == "no_backend":
            return "no_backend"
        if record.error_code == "overloaded":
            # It was shed as sure to be late, which an empty fleet might not have changed.
            idle = self.idle
            if self._has_tight_ttft(idle):
                return "tight_slo"
            if self._was_expected_to_miss and idle.ttft > job.ttft_slo:
                record.idle_ttft_ms = milliseconds(idle.ttft)
                return "long_prompt"
            if spent["intake"] + idle.ttft > job.ttft_slo and spent["intake"] > idle.ttft:
                return "intake"
        return cause_of_refusal(record)

    def _why_it_was_late(self, before: dict[str, float]) -> str:
        """A late first token is put down to the longest part before it."""
        job, idle, part = self.job, self.idle, max(before, key=before.__getitem__)
        if part == "failed_legs":
            return self._last_fault()
        if self._has_tight_ttft(idle):
            return "tight_slo"
        if part == "queue":
            return job.wait.mostly_held_by(before["queue"])
        if part in ("intake", "move"):
            return part
        # The prefill of an answer in one piece holds its decoding too.
        if not job.spec.observed and self._has_tight_tpot(idle):
            return "tight_slo"
        if part == "prefill":
            recomputed = job.prompt_tokens - job.hit.tokens > 2 * job.turn.added_tokens
            if job.hit.why_cold and recomputed and job.turn.is_later:
                return "cold_cache"  # Most of what it computed had been computed before.
            is_long = self._was_expected_to_miss and idle.ttft > job.ttft_slo
            if is_long and before["prefill"] < _SLOW * idle.ttft:
                self.record.idle_ttft_ms = milliseconds(idle.ttft)
                return "long_prompt"
        return self._slowest_backend(part)

    def _why_it_was_slow(self, before: dict[str, float], whole: dict[str, float]) -> str:
        """Pauses are to blame if the answer would have kept its pace without them."""
        after, job = {part: whole[part] - before[part] for part in _PARTS}, self.job
        pause = max(("move", "failed_legs"), key=after.__getitem__)
        if self._has_tight_tpot(self.idle):
            return "tight_slo"
        if after[pause] and after["decode"] <= job.slo.tpot * max(job.length - 1, 1):
            return "move" if pause == "move" else self._last_fault()
        return "slow_reader" if self.has_lagged else self._slowest_backend("decode")

    @property
    def _was_expected_to_miss(self) -> bool:
        """By now the fleet's timing has learned from this very request, so it alone is no proof."""
        job = self.job
        return not job.could_meet_slo if job.started else job.wait.latest_start < job.arrived

    def _has_tight_ttft(self, idle: IdleTimes) -> bool:
        if self._was_expected_to_miss and idle.short_prompts_ttft > idle.margin * self.job.ttft_slo:
            self.record.idle_ttft_ms = milliseconds(idle.ttft)
        return self.record.idle_ttft_ms is not None

    def _has_tight_tpot(self, idle: IdleTimes) -> bool:
        if self._was_expected_to_miss and idle.tpot > idle.margin * self.job.slo.tpot:
            self.record.idle_tpot_ms = milliseconds(idle.tpot)
        return self.record.idle_tpot_ms is not None

    def _last_fault(self) -> str:
        noted = [phase.attributes for phase in self.phases if phase.failed is not None][-1]
        if cause := _NOT_A_FAULT.get(Fault(str(noted["fault"]))):
            return cause
        self.record.cause_backend = str(noted.get("failed_backend") or "") or None
        return "backend_fault"

    def _slowest_backend(self, part: str) -> str:
        end = self.job.arrived + self.record.duration_ms / 1000
        ends = [phase.began for phase in self.phases[1:]] + [end]
        lengths = [
            (until - phase.began, str(phase.attributes["backend"]))
            for phase, until in zip(self.phases, ends, strict=True)
            if _part_of(phase) == part and phase.attributes.get("backend")
        ]
        self.record.cause_backend = max(lengths)[1] if lengths else None
        return "slow_backend"

    def _spent(self, until: float) -> dict[str, float]:
        """The seconds of each part of its life, up to that moment."""
        spent = dict.fromkeys(_PARTS, 0.0)
        part, since = "intake", self.job.arrived
        for phase in self.phases:
            for start, following in (phase.began, _part_of(phase)), (phase.failed, "failed_legs"):
                if start is not None and start < until:
                    spent[part] += start - since
                    part, since = following, start
        spent[part] += until - since
        return spent


def cause_of_refusal(record: RequestRecord) -> str:
    """For a 429 for overload or a 5xx, going by the error alone."""
    if record.status == 429:
        return "capacity"
    if record.error_code in ("shutting_down", "internal"):
        return "gateway"
    return "no_backend" if record.error_code == "no_backend" else "backend_fault"


def _part_of(phase: Phase) -> str:
    # An answer in one piece shows no end to its hand-off, and is nearly all decoding.
    is_decode = phase.name == "hand-off" and "with_decode" in phase.attributes
    return "decode" if is_decode else _PART_OF[phase.name]
