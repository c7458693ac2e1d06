"""Leaked counters are the commonest bug in this field, so the totals are recomputed throughout."""

from random import Random

import pytest

from gateway.scheduling.decisions import Move, Start
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.policies.taichi.gate import Gates
from gateway.scheduling.policies.taichi.slices import Slicer
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.spec import JobSpec
from gateway.scheduling.types import BUILT_IN_CLASSES, BackendSpec, Slo
from tests.support.sizes import long_variant

SLOS = [*BUILT_IN_CLASSES.values(), Slo("voice", 30, 1, stall=0.2)]


def check(scheduler):
    ledger = scheduler.ledger
    for name, backend in ledger.backends.items():
        here = [job for job in ledger.jobs if job.backend == name]
        prefills = [job for job in here if job.stage is Stage.PREFILLING]
        decodes = [job for job in here if job not in prefills]
        assert (set(backend.prefills), set(backend.decodes)) == (set(prefills), set(decodes))
        assert backend.prefill_kv == sum(job.context for job in prefills)
        assert backend.decode_kv == sum(job.context for job in decodes)
        assert backend.prefill_tokens == sum(p.tokens for p in backend.prefills.values())
        assert backend.sequences == sum(job.spec.sequences for job in here)
        assert ("tuned" in backend.adapters) == any(job.spec.is_adapter for job in here)
        leased = (t.kv_tokens for t in ledger.transfers.values() if t.source is backend)
        assert backend.leased_kv == sum(leased)
        assert backend.incoming_kv == sum(kv for m, kv in ledger.moves.values() if m.target == name)
        assert set(backend.between_slices) == {
            job for job in ledger.jobs if job.slicing.backend == name
        }
        assert all(job.stage is Stage.QUEUED for job in backend.between_slices)
    assert set(ledger.transfers) == {job for job in ledger.jobs if job.stage is Stage.LANDING}
    assert ledger.kv_in_transfer == sum(
        b.leased_kv + b.incoming_kv for b in ledger.backends.values()
    )
    assert scheduler.waiting == sum(job.stage is Stage.QUEUED for job in ledger.jobs)


def slice_often(monkeypatch, random):
    """Random events seldom leave a stream that is worth a slice."""

    def halfway(self, gate, job, backend, cached, now):
        return (cached + job.prompt_tokens) // 2 if job.prompt_tokens - cached > 200 else None

    admit = Gates.admit
    monkeypatch.setattr(Gates, "admit", lambda *given: random.random() < 0.5 and admit(*given))
    monkeypatch.setattr(Slicer, "pays", lambda *_: True)
    monkeypatch.setattr(Slicer, "next_end", halfway)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=long_variant) for n in range(1, 5))])
def test_totals_equal_the_live_jobs_through_any_events(policy, seed, monkeypatch):
    slice_often(monkeypatch, Random(seed))
    random, scheduler, now = Random(seed), Scheduler(POLICIES[policy]), 0.0
    kv_tokens = 400_000 if seed % 2 else 40_000
    specs = [BackendSpec(name, kv_tokens=kv_tokens, exports=True, imports=True) for name in "abc"]
    for spec in specs:
        scheduler.backend_changed(spec, up=True)
    exporting, moves, slices = set(), 0, 0
    for number in range(3000):
        now += random.expovariate(50)
        dice, jobs = random.random(), list(scheduler.ledger.jobs)
        backends = scheduler.ledger.backends.values()
        slicing = {j for b in backends for j, prefill in b.prefills.items() if prefill.slice_end}
        job = random.choice(jobs) if jobs else None
        if dice < 0.08 or (not job and dice >= 0.11):
            slo, seen = random.choice(SLOS), random.random() < 0.9
            spec = JobSpec(
                random.randint(1, 3000),
                slo,
                [(number % 7, 1)],
                "base" if number % 5 else "tuned",
                sequences=1 + number % 3,
                is_adapter=not number % 5,
                observed=seen,
                can_hand_off=number % 4 < 2,
                can_move=seen,
                can_slice=number % 4 > 0,
            )
            scheduler.arrived(Job(number, now, spec), now)
        elif dice < 0.09:
            scheduler.backend_changed(random.choice(specs), up=random.random() < 0.8)
        elif dice < 0.11:
            scheduler.drain_changed(random.choice("abc"), random.random() < 0.3)
        elif dice < 0.19:
            scheduler.finished(job, now, completed=bool(job.generated))
        elif job.stage is Stage.QUEUED:
            pass
        elif dice < 0.21:
            exporting.discard(job)
            scheduler.leg_failed(job, random.randint(0, job.generated), now)
        elif dice < 0.25:
            scheduler.prompt_counted(job, random.randint(1, 3000), random.choice([None, 0]))
        elif job in slicing:
            declined, slices = random.random() >= 0.9, slices + 1
            scheduler.sliced(job, random.choice([None, 0]), now, declined)
        elif job in exporting:
            exporting.remove(job)
            scheduler.exported(job, random.random() < 0.9, now)
        elif job in scheduler.ledger.moves:
            exporting |= {job} if scheduler.ledger.moves[job][0].with_kv else set()
            scheduler.was_cut(job, job.generated - random.randint(0, 1), now)
        else:
            scheduler.tokens_came(job, random.randint(1, 30), now)
        for decision in scheduler.decide(now):
            moves += isinstance(decision, Move)
            if isinstance(decision, Start) and decision.hand_off:
                exporting.add(decision.job)
        check(scheduler)
    for job in list(scheduler.ledger.jobs):
        scheduler.finished(job, now, completed=False)
    check(scheduler)
    assert moves and all(scheduler.is_empty(name) for name in "abc")
    assert slices > 5 or policy != "taichi"
