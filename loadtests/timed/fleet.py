"""A fleet of timed vLLM servers, for the live load tests."""

import re
from dataclasses import dataclass
from pathlib import Path

from gateway.errors import UsageError
from gateway.lab.hardware.profile import Profile
from gateway.lab.hardware.shapes import MODELS
from loadtests.live.fleets import Fleet
from loadtests.timed.install import install
from loadtests.timed.lag import read_lag
from loadtests.timed.model import write_model
from loadtests.timed.servers import connector_flags, empty, start_server
from loadtests.timed.settings import Settings
from loadtests.timed.step_times import MeasuredProfile

_TABLES = ("dense.csv", "attention.csv", "per_sequence.csv")


@dataclass(frozen=True)
class Timed(Fleet):
    kind = "timed"
    count: int
    # With `draft_tokens`, the servers decode speculatively.
    profile: Profile
    chunk_size: int = 2048
    dilation: float = 1.0
    connector: bool = True
    # The tokens that each server's CPU tier holds.
    offload: int = 0
    # vLLM's default.
    block_size: int = 64
    # For `vllm serve`.
    flags: tuple[str, ...] = ()
    # Has a folder of kernel timings under the profile's name.
    measurements: str | None = None
    # How late the outputs of steps come at p99, in seconds.
    jitter: float = 0.0
    # vLLM's other API server. Without it, VLLM_USE_RUST_FRONTEND says which.
    rust: bool = False

    def start(self, run):
        rig = run.lasting.rig_of(self)
        empty(list(rig.folders) or self.start_on(rig))
        run.folders = rig.folders
        return list(rig.folders)

    def start_on(self, rig):
        own = self._tables() | {"dilation": self.dilation, "jitter": self.jitter}
        flags = ["--max-num-batched-tokens", str(self.chunk_size)]
        flags += ["--block-size", str(self.block_size)]
        flags += connector_flags(self.connector, self.offload // self.block_size)
        # vLLM will not start unless its longest request fits, beside a block that it keeps empty.
        longest = min(self.profile.max_model_len, self.profile.kv_tokens - 3 * self.block_size)
        # One for all, since the gateway moves no KV between servers whose weights differ.
        model = write_model(rig.path(), longest)
        vllm, urls = install(), []
        for _ in range(self.count):
            settings = Settings(self.profile, rig.path(), **own)
            urls.append(start_server(rig, vllm, model, settings, [*flags, *self.flags], self.rust))
            rig.folders[urls[-1]] = Path(settings.folder)
        for url in urls:
            try:
                rig.wait_until_up(url, within=600)
            except UsageError as error:
                lines = (rig.folders[url] / "vllm.log").read_text().splitlines()
                raise UsageError("\n".join([f"{error}. Its log ends:", *lines[-80:]])) from None
        return urls

    def profiles(self):
        tables = self._tables()
        return [MeasuredProfile.of(self.profile, **tables) if tables else self.profile] * self.count

    def _tables(self):
        return _tables(Path(self.measurements, self.profile.name)) if self.measurements else {}

    def review(self, run, since):
        lag = read_lag(run.folders.values(), since)
        return {"dilation": self.dilation} | lag.figures(), lag.void


def _tables(folder):
    if missing := [name for name in _TABLES if not (folder / name).is_file()]:
        raise UsageError(f"{folder} has no {missing[0]}")
    model = re.sub(r"^[^-]*-|-tp\d+$", "", folder.name)
    if model not in MODELS:
        raise UsageError(f"{folder.name} is not named GPU-MODEL, for one of {', '.join(MODELS)}")
    return {"measurements": str(folder.absolute()), "layers": MODELS[model]["num_hidden_layers"]}
