"""The LoRA adapters on one backend. vLLM runs only so many at once, and by default one."""

from collections import Counter

from gateway.scheduling.job import Job
from gateway.scheduling.types import Load


class Adapters:
    def __init__(self) -> None:
        self._jobs: Counter[str] = Counter()
        # Those that the backend reports and that no job of ours accounts for.
        self._foreign: frozenset[str] = frozenset()
        self._slots: int | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._jobs or name in self._foreign

    def add(self, job: Job) -> None:
        if job.spec.is_adapter:
            self._jobs[job.spec.model] += 1

    def remove(self, job: Job) -> None:
        if job.spec.is_adapter:
            self._jobs[job.spec.model] -= 1
            if not self._jobs[job.spec.model]:
                del self._jobs[job.spec.model]

    def reported(self, load: Load) -> None:
        self._slots = load.max_adapters
        # The list is written only in a step, so an idle engine's may be old.
        self._foreign = frozenset() if load.running == 0 else load.adapters.difference(self._jobs)

    @property
    def too_many(self) -> bool:
        """One of them waits until another's requests have all ended."""
        return self._slots is not None and len(self._foreign.union(self._jobs)) > self._slots

    def wait_for(self, name: str) -> int:
        """A rank, not a time: 0 if a request for this adapter would run at once."""
        if self._slots is None or len(self._foreign.union(self._jobs, [name])) <= self._slots:
            return 0
        # It had better join a wait that has begun than begin another, and else the shortest.
        return 1 if name in self else 1 + self._jobs.total() + len(self._foreign)
