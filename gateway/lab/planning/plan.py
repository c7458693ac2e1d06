"""The recommendation: a fleet, its margin, its cost and its settings, beside plain routing's."""

from dataclasses import replace
from math import ceil
from statistics import fmean
from typing import Any

from gateway.lab.kv_cache import Offload
from gateway.lab.planning.checking import Checked, check_fleet, with_margin
from gateway.lab.planning.demand import WORTH_IT, Demand
from gateway.lab.planning.feasibility import why_impossible
from gateway.lab.planning.of_sessions import OfSessions
from gateway.lab.planning.setup import gateway_config, vllm_flags
from gateway.lab.planning.sizing import Option, Sizer

# The offload tier that is tried, in units of a backend's KV cache.
_TIER = 4


def make_plan(demand: Demand, gpu_price: float) -> dict[str, Any]:
    profile = demand.profile
    plan: dict[str, Any] = {"source": "simulated", "profile": profile.name, "rate": demand.load}
    plan |= {"feasible": False, "gpus_per_backend": profile.gpus, "notes": list(profile.notes)}
    if isinstance(demand, OfSessions):
        plan |= {"rate": None, "sessions": demand.load, "notes": plan["notes"] + demand.warnings()}
    if why := why_impossible(demand.sample, profile):
        return plan | {"advice": [f"No fleet of this GPU meets these SLOs: {why}."]}
    sizer = Sizer(demand)
    plain = sizer.tuned_plain()
    best = sizer.taichi(plain)
    if not best.each or not (checked := check_fleet(demand, best)):
        return plan | {"advice": ["No simulated fleet met these SLOs."]}
    checked = with_margin(demand, best, checked)
    # The long runs set the level for what only short ones have measured.
    level = checked.each / best.each
    options = {"recommended": _times(best, level)} | _baselines(demand, sizer, plain, level)
    tier = None if demand.offload else Offload(_TIER * profile.kv_tokens)
    if any(request.segments for request in demand.sample):
        name = "with_offload" if tier else "without_offload"
        options[name] = _times(sizer.with_tier(best, tier), level)
    plan |= {name: _row(demand, checked, option, gpu_price) for name, option in options.items()}
    if tier and "with_offload" in plan:
        size = tier.tokens * profile.kv_bytes_per_token
        plan["with_offload"] |= {"offload_tokens": tier.tokens, "offload_bytes": size}
    plan["recommended"] |= checked.held.who_pays
    if "sessions" not in plan:
        plan["recommended"]["goodput_99_per_backend"] = level * sizer.strict(best)
    return plan | {
        "rate": demand.rate(checked.held),
        "feasible": True,
        "gpu_price_per_hour": gpu_price,
        "check": _check(demand, checked),
        "vllm_flags": vllm_flags(demand, best.deployment),
        "config": gateway_config(demand, best.deployment, checked.backends),
        "advice": _advice(plan, options),
    }


def _baselines(demand: Demand, sizer: Sizer, plain: Option, level: float) -> dict[str, Option]:
    """They get long runs of their own, so that our faults are not put on them."""

    def checked(option: Option) -> Option:
        found = check_fleet(demand, _times(option, level)) if option.each else None
        return replace(option, each=found.nearest(level * option.each) if found else 0.0)

    stock, tuned = sizer.stock(plain), checked(plain)
    if tuned.each and stock.each <= plain.each:
        stock = _times(stock, tuned.each / plain.each)
    else:
        stock = checked(stock)
    return {"plain_routing": stock, "plain_routing_tuned": max(tuned, stock, key=lambda o: o.each)}


def _times(option: Option, level: float) -> Option:
    return replace(option, each=level * option.each)


def _row(demand: Demand, checked: Checked, option: Option, gpu_price: float) -> dict[str, Any]:
    backends = ceil(round(demand.load / option.each, 6)) if option.each else None
    if round(option.each / checked.each, 6) == 1:
        backends = checked.backends  # A large fleet's margin is not spent on making it smaller.
    gpus = (backends or 0) * demand.profile.gpus
    rate = demand.rate(checked.held)
    tokens_per_hour = 3600 * rate * fmean(r.prompt + r.output for r in demand.sample)
    row = {
        "backends": backends,
        "gpus": gpus or None,
        "goodput_per_backend": option.each * rate / demand.load,
        "cost_per_million_tokens": 1e6 * gpus * gpu_price / tokens_per_hour or None,
        "chunk_size": option.deployment.chunk_size,
        "connector": option.deployment.connector,
    }
    if isinstance(demand, OfSessions):
        row["developers_per_gpu"] = option.each / demand.profile.gpus
    return row


def _check(demand: Demand, checked: Checked) -> dict[str, Any]:
    held, failed = checked.held, checked.failed
    return {
        "backends": held.backends,
        "share_of_load": 1 / checked.scale,
        "run": held.extent,
        "attainment": held.attainment,
        "headroom": checked.each * checked.backends / demand.load - 1,
        "with_one_fewer": failed and failed.fault,
    }


def _advice(plan: dict[str, Any], options: dict[str, Option]) -> list[str]:
    best, plain, advice = options["recommended"], options["plain_routing_tuned"], []
    if not best.deployment.connector:
        advice.append("A KV connector would not pay here: pinning does as well.")
    ours, theirs = plan["recommended"]["backends"], plan["plain_routing_tuned"]["backends"]
    if theirs and (theirs < ours or (theirs == ours and best.each < WORTH_IT * plain.each)):
        advice.append(
            "This gateway would not add goodput here: plain routing does as well with "
            f"--max-num-batched-tokens {plain.deployment.chunk_size}."
        )
    elif theirs == ours:
        advice.append("At this load the gateway saves no backend; it gives headroom only.")
    if tier := plan.get("with_offload"):
        gain = options["with_offload"].each / best.each
        effect = "would not pay here"
        if gain > WORTH_IT**2:
            effect = (
                f"would let it carry {gain - 1:.0%} more. "
                f"To plan with it, add --offload-tokens {tier['offload_tokens']}"
            )
        size = f"{tier['offload_bytes'] / 2**30:,.0f} GiB of CPU memory"
        advice.append(f"An offload tier of {size} for each backend {effect}.")
    return advice
