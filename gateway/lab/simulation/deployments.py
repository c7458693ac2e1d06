"""A policy with the engine settings that it runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gateway.lab.simulation.baselines import (
    LeastTokens,
    PredictedLatency,
    ShortestFirst,
    SplitShortestFirst,
)
from gateway.lab.simulation.session_baselines import SessionAdmission, Sticky
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.policies.base import Policy
from gateway.scheduling.policies.plain import CacheAware
from gateway.scheduling.types import Role

# "stock" is least-requests routing on untuned engines. "taichi-in-engine" is the paper's policy
# as the paper ran it, inside a modified vLLM where KV moves without waiting for a prefill.
SIMULATED_POLICIES = (
    *("taichi", "stock", "aggregated", "disaggregated", "predicted-latency", "cache-aware"),
    *("shortest-first", "split-shortest-first", "taichi-paper", "taichi-in-engine"),
)
# These are given each request's session, as if by a header.
SESSION_POLICIES = ("sticky", "session-admission")
CLOSED_LOOP_POLICIES = ("taichi", "stock", "cache-aware", *SESSION_POLICIES)


@dataclass(frozen=True, slots=True)
class Deployment:
    policy: str
    chunk_size: int = 2048
    # The first so many backends are prefill-heavy, with a chunk size of their own.
    prefillers: int = 0
    prefill_chunk_size: int = 2048
    # Counts the prefill-heavy ones from the fleet's other end, where its GPUs differ.
    reverse: bool = False
    # The policy's own knob: least tokens if set (aggregated), the weight of TPOT
    # (predicted-latency), the imbalance allowed, in requests (cache-aware), the prompt tokens that
    # close a backend (shortest-first), or the seconds for which an idle session keeps its place
    # (session-admission).
    knob: float = 0.0
    connector: bool = True

    @property
    def in_engine(self) -> bool:
        return self.policy == "taichi-in-engine"

    def role(self, index: int) -> Role | None:
        if not self.prefillers:
            return None
        return Role.PREFILL if index < self.prefillers else Role.DECODE

    def chunk(self, index: int) -> int:
        return self.prefill_chunk_size if index < self.prefillers else self.chunk_size

    def build_policy(self) -> Callable[[FleetView], Policy]:
        match self.policy:
            case "aggregated" if self.knob:
                return LeastTokens
            case "stock":
                return POLICIES["aggregated"]
            case "predicted-latency":
                return partial(PredictedLatency, weight=self.knob)
            case "cache-aware" if self.knob:
                return partial(CacheAware, imbalance=self.knob)
            case "shortest-first":
                return partial(ShortestFirst, backlog=self.knob or 1)
            case "split-shortest-first":
                return partial(SplitShortestFirst, backlog=self.knob or 1)
            case "sticky":
                return Sticky
            case "session-admission":
                return partial(SessionAdmission, idle_limit=self.knob or 30.0)
            case "taichi-in-engine":
                return POLICIES["taichi-paper"]
        return POLICIES[self.policy]
