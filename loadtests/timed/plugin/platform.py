"""A platform that keeps vLLM's defaults for a GPU. Its CPU platform has no async scheduling."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


class TimedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "loadtests.timed.plugin.worker.TimedWorker"

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "loadtests.timed.plugin.worker.NoAttention"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "timed"

    @classmethod
    def inference_mode(cls):
        return torch.no_grad()

    @classmethod
    def discover_numa_topology(cls):
        return []  # Otherwise the NIXL connector pins every engine to the same core.

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def _nothing(cls, *args):
        pass

    import_kernels = import_ir_kernels = set_device = manual_seed_all = _nothing
    update_block_size_for_backend = _nothing
