"""Keeps other replicas' jobs in this replica's ledger and queue.

Every replica sees the whole fleet's load and the whole queue, runs the same policy over them,
and acts only on its own jobs. When the policy picks another's job for a backend, that backend
is left alone for a moment. So there is no leader to wait for, and none to lose.
"""

from collections.abc import Callable, Container

from msgspec.structs import replace

from gateway.scheduling.job import Job, Stage
from gateway.scheduling.replicas.reports import JobNews, Lesson, Report
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import Role

# Token counts go out this often, and less often once the fleet's streams make that dear.
_OFTENEST, _RAREST, _SECONDS_PER_STREAM = 0.05, 0.25, 40e-6
_MARKS_TAUGHT = 65_536


class Mirror:
    def __init__(
        self,
        scheduler: Scheduler,
        eligible: Callable[[str], Container[str] | None] = lambda model: None,
    ) -> None:
        self._scheduler, self._eligible = scheduler, eligible
        self._view, self._ledger = scheduler.view, scheduler.ledger
        self._theirs: dict[str, dict[int, Job]] = {}
        self._told: dict[Job, None] = {}

    @property
    def interval(self) -> float:
        return min(max(len(self._ledger.jobs) * _SECONDS_PER_STREAM, _OFTENEST), _RAREST)

    @property
    def has_news(self) -> bool:
        return bool(self._ledger.changed)

    def set_company(self, peers: bool, eldest: bool) -> None:
        """The eldest replica sets the roles, which would otherwise drift apart."""
        self._view.sets_roles = eldest
        if not peers:
            self._ledger.changed, self._told = None, {}
        elif self._ledger.changed is None:
            self._ledger.changed = {}

    # Telling

    def changes(self, now: float) -> Report | None:
        """Our jobs that have changed their stage since the last report."""
        changed = self._ledger.changed
        if not changed:
            return None
        self._ledger.changed = {}
        return Report([self._news(job, now) for job in changed])

    def progress(self, now: float) -> Report:
        report = self.changes(now) or Report()
        report.tokens = [
            (job.id, job.generated, now - job.last_token)
            for job in self._told
            if job.stage is Stage.DECODING
        ]
        if self._view.sets_roles:
            report.decode_heavy = [b.name for b in self._ledger.usable if b.role is Role.DECODE]
        return report

    def everything(self, now: float) -> Report:
        """For a replica that is new, or has missed a report."""
        self._told.clear()
        if self._ledger.changed:
            self._ledger.changed = {}
        usable = self._ledger.usable
        marks = _MARKS_TAUGHT // max(len(usable), 1)
        return Report(
            [self._news(job, now) for job in self._ledger.jobs if not job.owner],
            whole=True,
            lessons=[
                Lesson(
                    b.name,
                    b.latency.chunk_size,
                    b.latency.fits(),
                    b.prefixes.newest(marks),
                )
                for b in usable
            ],
        )

    def _news(self, job: Job, now: float) -> JobNews:
        backend = self._ledger.backends.get(job.backend)
        prefill = backend.prefills.get(job) if backend else None
        spec = replace(job.spec, slo=job.slo, prefix=() if job in self._told else job.spec.prefix)
        self._told[job] = None
        if job.stage is Stage.DONE:
            del self._told[job]
        return JobNews(
            job.id,
            now - job.arrived,
            spec,
            job.turn.session,
            job.turn.allowance,
            job.stage,
            job.backend,
            job.generated,
            None if job.first_token is None else now - job.first_token,
            now - job.last_token,
            job.completed,
            prefill.slice_end if prefill else None,
            job.hit.tokens if job.hit.is_reported and not job.hit.was_pulled else None,
        )

    # Hearing

    def heard(self, replica: str, report: Report, now: float) -> None:
        jobs = self._theirs.setdefault(replica, {})
        if report.whole:
            for number in jobs.keys() - {news.id for news in report.jobs}:
                self._scheduler.finished(jobs.pop(number), now, completed=False)
        for lesson in report.lessons:
            if backend := self._ledger.backends.get(lesson.backend):
                backend.latency.learn_from(lesson.chunk_size, lesson.fits)
                backend.prefixes.learn_from(lesson.prefix_marks)
        for news in report.jobs:
            if news.id in jobs or news.stage is not Stage.DONE:
                job = jobs.get(news.id) or self._meet(replica, news, now)
                self._follow(job, news, now)
                if job.stage is Stage.DONE:
                    del jobs[news.id]
        add_tokens = self._ledger.add_tokens
        for number, generated, age in report.tokens:
            stream = jobs.get(number)
            if stream and stream.stage is Stage.DECODING and generated > stream.generated:
                add_tokens(stream, generated - stream.generated, now - age)
        if report.decode_heavy is not None and not self._view.sets_roles:
            decode_heavy = set(report.decode_heavy)
            for name, each in self._ledger.backends.items():
                each.role = Role.DECODE if name in decode_heavy else Role.PREFILL

    def forget(self, replica: str, now: float) -> None:
        for job in self._theirs.pop(replica, {}).values():
            self._scheduler.finished(job, now, completed=False)

    def _meet(self, replica: str, news: JobNews, now: float) -> Job:
        # Only its own replica can order these.
        spec = replace(news.spec, can_move=False, can_slice=False, can_pull=False)
        job = Job(news.id, now - news.age, spec, self._eligible(spec.model))
        job.owner, job.turn.session = replica, news.session
        job.set_slo(spec.slo, news.allowance)
        self._theirs[replica][news.id] = job
        self._scheduler.arrived(job, now, waits=news.stage is Stage.QUEUED and not news.generated)
        return job

    def _follow(self, job: Job, news: JobNews, now: float) -> None:
        ledger, backend = self._ledger, self._ledger.backends.get(news.backend)
        if news.cached is not None and not job.hit.is_reported:
            ledger.correct_prompt(job, job.prompt_tokens, news.cached)
        if job.stage is not Stage.QUEUED and news.generated > job.generated:
            ledger.add_tokens(job, news.generated - job.generated, now - news.last_token_age)
        ledger.rewind(job, news.generated)
        if news.first_token_age is not None:
            job.first_token, job.last_token = now - news.first_token_age, now - news.last_token_age
        if news.stage is Stage.DONE:
            return self._scheduler.finished(job, now, news.completed)
        self._follow_slice(job, news, now)
        if (job.stage, job.backend) == (news.stage, news.backend):
            return
        if was_queued := job.stage is Stage.QUEUED:
            self._scheduler.policy.withdraw(job, now)
        if backend is None:
            ledger.requeue(job, now)
        elif news.stage is Stage.PREFILLING:
            cached = min(backend.cached_tokens(job), (news.slice_end or job.context) - 1)
            ledger.start_prefill(job, backend, cached, now, news.slice_end)
        elif job.backend == news.backend:
            ledger.start_decode(job, now)
        elif news.stage is Stage.LANDING and job.backend:
            ledger.start_decode(job, now)
            ledger.land(job, backend, now)
        else:
            ledger.adopt(job, backend, now)
        if was_queued:
            self._view.started(job)

    def _follow_slice(self, job: Job, news: JobNews, now: float) -> None:
        """Any news but of the same slice means that the slice is over."""
        backend = self._ledger.backends.get(job.backend)
        prefill = backend.prefills.get(job) if backend else None
        if prefill and prefill.slice_end not in (None, news.slice_end):
            self._scheduler.sliced(job, None, now)
