"""The recommendation: a fleet, its cost, its flags and its config, beside plain routing's."""

import shlex
from math import inf
from statistics import fmean
from typing import Any

import yaml

from gateway.lab.hardware.profile import Profile
from gateway.lab.planning.sizing import LARGEST_SIMULATED, Sized, Sizer, why_impossible
from gateway.lab.reports import table
from gateway.scheduling.types import Slo

_CONNECTOR = '{"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
# A gain in goodput below this is within the simulation's noise.
_WORTH_IT = 1.03
_FIRST_PORT, _MOST_LISTED = 8001, 4096


def make_plan(sizer: Sizer, profile: Profile, rate: float, gpu_price: float) -> dict[str, Any]:
    plan: dict[str, Any] = {"source": "simulated", "profile": profile.name, "rate": rate}
    if why := why_impossible(sizer.sample, profile):
        return plan | {
            "feasible": False,
            "advice": [f"No fleet of this GPU meets these SLOs: {why}."],
        }
    stock, plain = sizer.stock(), sizer.tuned_plain()
    pinning = sizer.taichi(False, plain)
    moving = sizer.taichi(True, plain) if pinning.backends != 1 else pinning
    best = moving if _beats(moving, pinning) else pinning
    if best.backends is None:
        return plan | {
            "feasible": False,
            "advice": ["No simulated fleet met these SLOs at any rate."],
        }

    tokens_per_hour = 3600 * rate * fmean(r.prompt + r.output for r in sizer.sample)

    def option(sized: Sized) -> dict[str, Any]:
        hourly = (sized.backends or 0) * profile.gpus * gpu_price
        return {
            "backends": sized.backends,
            "goodput_per_backend": sized.goodput_per_backend,
            "cost_per_million_tokens": 1e6 * hourly / tokens_per_hour if hourly else None,
            "chunk_size": sized.deployment.chunk_size,
            "connector": sized.deployment.connector,
        }

    advice = []
    if best is pinning:
        advice.append("A KV connector would not pay here: pinning does as well.")
    if not _beats(best, plain):
        advice.append(
            "This gateway would not add goodput here: plain routing does as well with "
            f"--max-num-batched-tokens {plain.deployment.chunk_size}."
        )
    elif plain.backends is not None and plain.backends <= best.backends:
        advice.append("At this rate the gateway saves no backend; it gives headroom only.")
    if best.backends > LARGEST_SIMULATED:
        advice.append(f"Counts over {LARGEST_SIMULATED} are scaled up from a fleet of that size.")
    return plan | {
        "feasible": True,
        "gpus_per_backend": profile.gpus,
        "gpu_price_per_hour": gpu_price,
        "recommended": option(best) | sizer.price(best),
        "plain_routing": option(stock),
        "plain_routing_tuned": option(plain),
        "vllm_flags": _vllm_flags(best, profile),
        "config": _config(best, profile, {r.slo.name: r.slo for r in sizer.sample}),
        "advice": advice,
    }


def describe(plan: dict[str, Any]) -> str:
    heading = f"For {plan['rate']:g} requests/s on {plan['profile']} (simulated):"
    if not plan["feasible"]:
        return "\n".join([heading, *plan["advice"]])
    price = f"cost per million tokens, at {plan['gpu_price_per_hour']:g} a GPU-hour"
    rows = [["", "backends", "chunk size", "goodput each", price]]
    names = {"recommended": "taichi-gateway", "plain_routing": "plain routing"}
    for key, name in (names | {"plain_routing_tuned": "plain routing, tuned"}).items():
        option = plan[key]
        cost = f"{option['cost_per_million_tokens']:.3f}" if option["backends"] else "-"
        each = f"{option['goodput_per_backend']:.3g}/s"
        rows.append(
            [name, str(option["backends"] or "none"), str(option["chunk_size"]), each, cost]
        )
    start = (
        f"Start each backend with:\n  vllm serve MODEL --port PORT {shlex.join(plan['vllm_flags'])}"
    )
    if plan["recommended"]["connector"]:
        start += "\n  and its own VLLM_NIXL_SIDE_CHANNEL_PORT."
    config = f"Gateway config (--config-out writes it to a file):\n\n{plan['config']}"
    who_pays = (
        "At its goodput, {attainment_by_tokens:.0%} of tokens and {attainment_longest_tenth:.0%} "
        "of the longest tenth of prompts are in SLO,\nand the worst request is "
        "{worst_lateness_s:.0f} s late. For 99% in SLO, allow {goodput_99_per_backend:.3g}/s each."
    ).format(**plan["recommended"])
    return "\n\n".join([heading, table(rows), who_pays, *plan["advice"], start, config.rstrip()])


def _beats(ours: Sized, theirs: Sized) -> bool:
    fewer = (ours.backends or inf) < (theirs.backends or inf)
    more = (ours.backends or inf) > (theirs.backends or inf)
    return fewer or (not more and ours.goodput_per_backend > _WORTH_IT * theirs.goodput_per_backend)


def _vllm_flags(sized: Sized, profile: Profile) -> list[str]:
    chunk = sized.deployment.chunk_size
    flags = [
        "--max-num-batched-tokens",
        str(chunk),
        "--max-num-seqs",
        str(_sequences(sized, profile)),
    ]
    flags += ["--enable-prompt-tokens-details"]
    flags += ["--tensor-parallel-size", str(profile.gpus)] * (profile.gpus > 1)
    return flags + ["--kv-transfer-config", _CONNECTOR] * sized.deployment.connector


def _sequences(sized: Sized, profile: Profile) -> int:
    """vLLM refuses to start with more sequences than tokens in a step."""
    return min(profile.max_sequences, sized.deployment.chunk_size)


def _config(sized: Sized, profile: Profile, slos: dict[str, Slo]) -> str:
    def duration(seconds: float) -> str:
        return "off" if seconds == inf else f"{seconds * 1000:.3f}".rstrip("0").rstrip(".") + "ms"

    if len(slos) == 1:
        slos = {"chat": next(iter(slos.values()))}  # The default class: no header is needed.
    limits = {
        "chunk_size": sized.deployment.chunk_size,
        "max_sequences": _sequences(sized, profile),
    }
    ports = range(_FIRST_PORT, _FIRST_PORT + min(sized.backends or 0, _MOST_LISTED))
    config = {
        "version": 1,
        "classes": {
            n: {"ttft": duration(s.ttft), "tpot": duration(s.tpot)} for n, s in slos.items()
        },
        "backends": [{"url": f"http://127.0.0.1:{port}", **limits} for port in ports],
    }
    return yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120)
