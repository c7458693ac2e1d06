"""What a fleet tells the plug-in in each of its servers."""

import json
import os
from dataclasses import asdict, dataclass

from gateway.lab.hardware.profile import Profile

_VARIABLE = "TAICHI_TIMED_SETTINGS"
# A token's KV is its id, as one 64-bit number.
BYTES_A_TOKEN = 8
OFFLOAD_GB_PER_S = 25


@dataclass(frozen=True)
class Settings:
    # The size of the KV, the link, and the step times unless there are `measurements`.
    profile: Profile
    # The server's own, for its KV, its socket and its logs.
    folder: str
    # One GPU's kernel timings, which are of one of the model's `layers`.
    measurements: str | None = None
    layers: int = 0
    # Every step and transfer takes this many times as long.
    dilation: float = 1.0
    # How late the outputs of steps come at p99, in seconds, as on a crowded host.
    jitter: float = 0.0

    def environment(self):
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls):
        values = json.loads(os.environ[_VARIABLE])
        return cls(**values | {"profile": Profile(**values["profile"])})

    def real_bytes(self, own_bytes):
        """What the profile's model would have in place of so much of our KV."""
        return own_bytes // BYTES_A_TOKEN * self.profile.kv_bytes_per_token
