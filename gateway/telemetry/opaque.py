"""Ids for sessions and prefixes, from which nobody who lacks the secret can confirm a guess."""

import secrets
from hashlib import blake2b
from time import time

from gateway.scheduling.job import Job


class OpaqueIds:
    def __init__(self) -> None:
        # The eldest sorts first.
        self.secret = f"{int(time()):08x}{secrets.token_hex(16)}".encode()

    def session(self, tenant: str, name: str) -> str:
        return blake2b(f"{tenant} {name}".encode(), digest_size=8, key=self.secret).hexdigest()

    def prefix(self, job: Job, marks: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """A few of a prompt's marks, which are the job's, but placed by its true count."""
        if not job.spec.prefix:
            return []
        # Where an earlier turn ended, so that what a turn repeats is known exactly.
        places = _ladder(len(marks)) | {job.turn.repeated_marks or 1}
        kept = [marks[place - 1] for place in sorted(places)]
        return [(self._hidden(mark), tokens) for mark, tokens in kept]

    def _hidden(self, mark: int) -> int:
        # 48 bits, since jq and JavaScript would round a longer number.
        return int.from_bytes(blake2b(b"%d" % mark, digest_size=6, key=self.secret).digest())


def _ladder(count: int) -> set[int]:
    """Round numbers near 1 and near `count`, so that prompts of any lengths pick the same ones."""
    places = set()
    for step in (1 << power for power in range(count.bit_length())):
        last = count - count % step
        places |= {step, 3 * step, last - step, last}
    return {place for place in places if 0 < place <= count}
