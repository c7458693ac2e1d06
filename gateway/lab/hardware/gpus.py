"""The data sheets of GPUs.

The Blackwell cards' and the L4's are from ai-dynamo/aiconfigurator, and AMD's from
SemiAnalysisAI/InferenceX-app.
"""

import re
from dataclasses import dataclass

from gateway.errors import UsageError


@dataclass(frozen=True)
class Gpu:
    memory_gib: float
    memory_gb_per_s: float
    # Dense, in 16 bits.
    tflops: float
    # Between the GPUs of one backend, in each direction.
    peer_gb_per_s: float = 25.0
    # The narrowest floats that it multiplies. Narrower weights are unpacked first.
    least_bits: int = 16
    # What vLLM 0.35 takes when it cannot measure what is free, as with NIXL. Otherwise it is more.
    memory_share: float = 0.92


GPUS = {
    "a100": Gpu(80, 2039, 312, 300),
    "a100-40gb": Gpu(40, 1555, 312, 300),
    "h100": Gpu(80, 3350, 989, 450, 8),
    "h200": Gpu(140, 4800, 989, 450, 8),
    "b200": Gpu(179, 7700, 2250, 900, 4),
    "b300": Gpu(268, 7750, 2250, 900, 4),
    "gb200": Gpu(185, 8000, 2500, 900, 4),
    "gb300": Gpu(277, 8000, 2500, 900, 4),
    "mi300x": Gpu(192, 5300, 1307, 448, 8),
    "mi325x": Gpu(256, 6000, 1307, 448, 8),
    "mi355x": Gpu(288, 8000, 2516, 538, 4),
    "l4": Gpu(22.5, 300, 121, least_bits=8),
    "l40s": Gpu(45, 864, 362, least_bits=8),
    "rtx4090": Gpu(24, 1008, 165, least_bits=8),
    "rtxpro6000": Gpu(96, 1792, 504, 50, 4),
}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]|nvidia|amd|sxm\d?|80gb", "", name.lower())


def find_gpu(name: str) -> Gpu:
    """A known GPU, or a data sheet as `GiB,GB/s,TFLOPS`."""
    for known, gpu in GPUS.items():
        if _plain(known) == _plain(name):
            return gpu
    numbers = name.split(",")
    if len(numbers) == 3 and all(re.fullmatch(r"\s*[1-9]\d{0,5}(\.\d+)?\s*", n) for n in numbers):
        memory, bandwidth, tflops = map(float, numbers)
        return Gpu(memory, bandwidth, tflops)
    raise UsageError(f"GPU {name!r:.80} is not one of {', '.join(GPUS)}, nor GiB,GB/s,TFLOPS")
