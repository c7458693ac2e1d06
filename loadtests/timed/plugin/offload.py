"""A CPU tier for vLLM's own OffloadingConnector. Only its copies are replaced, and timed."""

import ctypes
import time

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from loadtests.timed.settings import OFFLOAD_GB_PER_S, Settings


class TimedTier(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return Copier()


class Copier(OffloadingWorker):
    def __init__(self):
        self._settings, self._blocks = Settings.from_environment(), {}
        # Each job's end and result, and when each direction is next free.
        self._jobs, self._free_at = {}, {"store": 0.0, "load": 0.0}

    def submit_store(self, job_id, device, tier):
        for block, address, size in _places(tier, device):
            self._blocks[block] = ctypes.string_at(address, size)
        return self._begin(job_id, "store", device)

    def submit_load(self, job_id, tier, device, expedited=False):
        for block, address, size in _places(tier, device):
            ctypes.memmove(address, self._blocks[block], size)
        return self._begin(job_id, "load", device)

    def _begin(self, job_id, way, device):
        size = self._settings.real_bytes(int(device.sizes.sum()))
        seconds = size / (OFFLOAD_GB_PER_S * 1e9) * self._settings.dilation
        self._free_at[way] = max(self._free_at[way], time.monotonic()) + seconds
        self._jobs[job_id] = self._free_at[way], TransferResult(job_id, True, size, seconds)
        return True

    def get_finished(self):
        now = time.monotonic()
        ended = [job for job, (end, _) in self._jobs.items() if end <= now]
        return [self._jobs.pop(job)[1] for job in ended]

    def make_compute_wait(self, job_ids):
        pass  # A copy is made when it is submitted, so no step can overwrite its source.

    def wait(self, job_ids):
        ends = [self._jobs[job][0] for job in job_ids if job in self._jobs]
        time.sleep(max(max(ends, default=0) - time.monotonic(), 0))


def _places(tier, device):
    return zip(tier.block_ids, device.ptrs.tolist(), device.sizes.tolist(), strict=True)
