"""The prefiller's side of the NIXL connector: KV held for another engine to read."""

import asyncio
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import uuid4
from zlib import crc32

_REMEMBERED = 10_000


def digest(ids: list[int]) -> int:
    return crc32(array("I", ids))


@dataclass
class _Lease:
    digest: int
    release: Callable[[], None]
    expiry: asyncio.TimerHandle


class Leases:
    def __init__(self, host: str, port: int, seconds: float) -> None:
        self.engine_id = str(uuid4())
        self.expired = 0
        self._host, self._port, self._seconds = host, port, seconds
        self._held: dict[str, _Lease] = {}
        self._ended: OrderedDict[str, str] = OrderedDict()

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, name: str) -> bool:
        return name in self._held or name in self._ended

    def grant(
        self, ids: list[int], blocks: int, release: Callable[[], None], name: str | None
    ) -> dict[str, Any]:
        name, loop = name or uuid4().hex, asyncio.get_running_loop()
        self._held[name] = _Lease(
            digest(ids), release, loop.call_later(self._seconds, self._expire, name)
        )
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(blocks))],
            "remote_engine_id": self.engine_id,
            "remote_request_id": name,
            "remote_host": self._host,
            "remote_port": self._port,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": len(ids),
            "remote_blocks_expiry_time": loop.time() + self._seconds,
            "remote_lease_extension": 20,
            "remote_registration_generation": 1,
            "transfer_mode": "pull",
        }

    def read(self, name: str, ids_digest: int) -> str:
        """Returns ok, or what is wrong: expired, used_twice or other_tokens."""
        lease = self._held.get(name)
        if lease is None:
            return self._ended.get(name, "expired")
        self.free(name)
        return "ok" if lease.digest == ids_digest else "other_tokens"

    def free(self, name: str, later_reads: str = "used_twice") -> None:
        if lease := self._held.pop(name, None):
            lease.expiry.cancel()
            lease.release()
            self._ended[name] = later_reads
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)

    def _expire(self, name: str) -> None:
        self.expired += 1
        self.free(name, "expired")
