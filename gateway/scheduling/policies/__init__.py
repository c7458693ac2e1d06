"""The policies that `--policy` can name."""

from gateway.scheduling.policies.base import Policy
from gateway.scheduling.policies.paper import TaiChiPaper
from gateway.scheduling.policies.plain import Aggregated, CacheAware, Disaggregated
from gateway.scheduling.policies.taichi.policy import TaiChi

POLICIES: dict[str, type[Policy]] = {
    "taichi": TaiChi,
    "taichi-paper": TaiChiPaper,
    "aggregated": Aggregated,
    "cache-aware": CacheAware,
    "disaggregated": Disaggregated,
}
