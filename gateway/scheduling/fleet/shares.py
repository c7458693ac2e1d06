"""Fair shares: under contention, tenants get the fleet's tokens in proportion to their weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import exp, inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job


@dataclass(slots=True)
class _Account:
    asked: float = 0.0
    served: float = 0.0
    # An answer is paid for in advance at the tenant's mean length, and settled at its end.
    mean_output: float = 100.0
    mean_prompt: float = 0.0
    last_seen: float = 0.0
    over_until: float = -inf


class Shares:
    def __init__(self) -> None:
        self.weights: Mapping[str, float] = {}
        # Tenants that want more than their share of a fleet that cannot give it.
        self.over_share: frozenset[str] = frozenset()
        self._accounts: dict[str, _Account] = {}
        self._updated: float | None = None

    def arrived(self, job: Job, now: float) -> None:
        account = self._accounts.get(job.spec.tenant)
        if account is None:
            account = self._accounts[job.spec.tenant] = _Account()
        account.asked += job.prompt_tokens + account.mean_output
        account.mean_prompt += (job.prompt_tokens - account.mean_prompt) / 20
        account.last_seen = now

    def started(self, job: Job) -> None:
        if job.prepaid is None and (account := self._accounts.get(job.spec.tenant)):
            job.prepaid = account.mean_output
            account.served += job.prompt_tokens + job.prepaid

    def finished(self, job: Job) -> None:
        if job.prepaid is not None and (account := self._accounts.get(job.spec.tenant)):
            owed = job.generated - job.prepaid
            account.served = max(account.served + owed, 0.0)
            account.asked = max(account.asked + owed, 0.0)
            account.mean_output += (job.generated - account.mean_output) / 20

    def in_turn(self, tenants: Collection[str]) -> list[str]:
        """The least served for its weight comes first, and those over their share last."""

        def place(tenant: str) -> tuple[bool, float]:
            account = self._accounts.get(tenant)
            served = account.served if account else 0.0
            return tenant in self.over_share, served / self.weights.get(tenant, 1.0)

        return sorted(tenants, key=place) if len(tenants) > 1 else list(tenants)

    def is_due(self, now: float) -> bool:
        """An update looks at every tenant, so with many of them it is made less often."""
        seconds = min(len(self._accounts) / tuned.TENANTS_PER_SECOND, tuned.SLOWEST_SHARES)
        return self._updated is None or now >= self._updated + seconds

    def update(self, now: float, waiting: Mapping[str, int]) -> None:
        """`waiting` has the number of each tenant's requests in the queue."""
        keep = exp(-(now - (now if self._updated is None else self._updated)) / tuned.USAGE_MEMORY)
        self._updated, accounts = now, self._accounts
        for tenant, account in list(accounts.items()):
            account.asked *= keep
            account.served *= keep
            if now - account.last_seen > tuned.PRESENT and not waiting.get(tenant):
                del accounts[tenant]
        if len(accounts) < 2:
            self.over_share = frozenset()
            return
        weights = {tenant: self.weights.get(tenant, 1.0) for tenant in accounts}
        wants = {
            tenant: max(a.asked, waiting.get(tenant, 0) * (a.mean_prompt + a.mean_output))
            for tenant, a in accounts.items()
        }
        served = sum([a.served for a in accounts.values()])
        # A flood's tight SLOs can lower what is served, which is not its victim's fault.
        level = min(sum(wants.values()), 2 * served) / sum(weights.values())
        for tenant, account in accounts.items():
            if served and wants[tenant] > tuned.OVER_SHARE * max(
                level * weights[tenant], account.served
            ):
                account.over_until = now + tuned.OVER_SHARE_FOR
        self.over_share = frozenset(
            t for t, account in accounts.items() if account.over_until > now
        )
