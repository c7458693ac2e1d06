"""The kinds of fleet that a scenario can run on."""

import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass

from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.hardware.store import dump_profile
from gateway.lab.processes import free_port


class Fleet(ABC):
    # The word for its figures.
    kind = "measured"
    # How many times as long as real ones its steps take, and so its traffic's times too.
    dilation = 1.0

    @abstractmethod
    def start(self, run):
        """Starts its backends as processes of the run, and returns their URLs once they are up."""

    def listed(self, run):
        """Its backends as the gateway's config has them."""
        return run.backends

    def profiles(self):
        """What stands for its backends in the simulator."""
        raise NotImplementedError("this fleet cannot be simulated")

    def review(self, run, since):
        """Its own figures from that monotonic time on, and why the run is void, if it is."""
        return {}, None


@dataclass(frozen=True)
class Emulators(Fleet):
    kind = "emulated"
    count: int
    speed: float = 1.0
    profile: Profile = A100
    flags: tuple[str, ...] = ()
    # Those of another model.
    beside: "Emulators | None" = None

    def start(self, run):
        profile = run.path(dump_profile(self.profile))
        flags = "--profile", profile, "--speed", str(self.speed), *self.flags
        urls = run.emulators(self.count, *flags)
        return urls + self.beside.start(run) if self.beside else urls

    def profiles(self):
        return [self.profile.slowed(1 / self.speed)] * self.count


@dataclass(frozen=True)
class Engines(Fleet):
    """Real servers, each started by the command in --engine."""

    count: int

    def start(self, run):
        command, ports = run.needs("engine"), [free_port() for _ in range(self.count)]
        urls = [run.start_other(shlex.split(command.format(port=p)), p) for p in ports]
        run.wait_until_up(*urls, within=600)
        return urls


class Running(Fleet):
    """The real servers that --backend names."""

    def start(self, run):
        return run.needs("backend")
