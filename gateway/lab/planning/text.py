"""A plan, in words and a table."""

import shlex
from typing import Any

from gateway.lab.reports import printable, table

_ROWS = {
    "recommended": "taichi-gateway",
    "with_offload": "  with an offload tier",
    "without_offload": "  with no offload tier",
    "plain_routing": "plain routing",
    "plain_routing_tuned": "plain routing, tuned",
}


def describe(plan: dict[str, Any]) -> str:
    load = (
        f"{plan['sessions']:,} sessions" if "sessions" in plan else f"{plan['rate']:g} requests/s"
    )
    gpus = _counted(plan["gpus_per_backend"], "GPU")
    parts = [f"For {load} on {printable(plan['profile'])}, with {gpus} to a backend (simulated):"]
    if plan["feasible"]:
        parts += [_table(plan), _margin(plan["check"]), _who_pays(plan["recommended"])]
    parts += ["\n".join(plan["advice"]), "\n".join(printable(n, 2000) for n in plan["notes"])]
    if plan["feasible"]:
        config = f"Gateway config (--config-out writes it to a file):\n\n{plan['config'].rstrip()}"
        parts += [_start(plan), config]
    return "\n\n".join(filter(None, parts))


def _table(plan: dict[str, Any]) -> str:
    price = f"cost per million tokens, at {plan['gpu_price_per_hour']:g} a GPU-hour"
    goodput = "developers to a GPU" if "sessions" in plan else "goodput each"
    rows = [["", "backends", "GPUs", "chunk size", goodput, price]]
    for key, name in _ROWS.items():
        if option := plan.get(key):
            cost = f"{option['cost_per_million_tokens']:.3f}" if option["backends"] else "-"
            each = f"{option['goodput_per_backend']:.3g}/s"
            each = f"{option['developers_per_gpu']:.1f}" if "sessions" in plan else each
            counts = str(option["backends"] or "none"), str(option["gpus"] or "-")
            rows.append([name, *counts, str(option["chunk_size"]), each, cost])
    return table(rows)


def _margin(check: dict[str, Any]) -> str:
    fleet = _counted(check["backends"], "backend")
    if check["share_of_load"] < 1:
        fleet += f" and {100 * check['share_of_load']:.3g}% of the load"
    lines = [
        f"Checked on another seed, over {check['run']}: with {fleet}, "
        f"{check['attainment']:.1%} are in SLO."
    ]
    if check["headroom"] >= 0.005:
        lines.append(f"Margin: there is room for {check['headroom']:.0%} more load.")
    else:
        lines.append("Margin: none was found. If the load may grow, add a backend.")
    if check["with_one_fewer"]:
        lines.append(f"With a backend fewer, {check['with_one_fewer']}.")
    return "\n".join(lines)


def _who_pays(ours: dict[str, Any]) -> str:
    said = (
        "In that check, {attainment_by_tokens:.0%} of tokens and {attainment_longest_tenth:.0%} "
        "of the longest tenth of prompts are in SLO,\nand the worst request is "
        "{worst_lateness_s:.0f} s late."
    ).format(**ours)
    if strict := ours.get("goodput_99_per_backend"):
        said += f" For 99% in SLO, allow about {strict:.3g}/s each."
    return said


def _start(plan: dict[str, Any]) -> str:
    command = f"vllm serve MODEL --port PORT {shlex.join(plan['vllm_flags'])}"
    side_channel = "\n  and its own VLLM_NIXL_SIDE_CHANNEL_PORT." * plan["recommended"]["connector"]
    return f"Start each backend with:\n  {command}{side_channel}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
