"""Stretches a run's traffic to suit a fleet whose time is dilated, and shrinks its report back.

A machine that is too slow for a fleet can then run it: with steps, arrivals and SLOs all three
times as long, the hosts' own work counts a third.
"""

from dataclasses import replace

from gateway.errors import UsageError
from gateway.lab.traffic import ClosedLoop, Window
from gateway.lab.workloads.base import Adjusted


def factor(text):
    if not 1 <= float(text) <= 100:
        raise ValueError(text)
    return float(text)


def dilated(traffic, by):
    """It is played at the same load as before."""

    def stretched(request):
        slo = request.slo
        if slo.is_auto:
            raise UsageError("this traffic has the gateway's own SLOs, which cannot be dilated")
        times = {name: getattr(slo, name) * by for name in ("ttft", "tpot", "stall", "ttft_per_1k")}
        at, patience = request.at * by, request.patience * by
        return replace(request, at=at, patience=patience, slo=replace(slo, **times))

    if by == 1:
        return traffic
    if isinstance(traffic, ClosedLoop):
        sessions = [session.changed(stretched) for session in traffic.sessions]
        window = Window(traffic.window.warm_up * by, traffic.window.seconds * by)
        return ClosedLoop(sessions, window, traffic.longest_think * by)
    recorded = list(map(stretched, traffic.recorded))
    return replace(traffic, workload=Adjusted(traffic.workload, stretched), recorded=recorded)


def undilated(report, by):
    """The lab's reports end the name of each time in `_s`, and of each rate in `_per_s`."""

    def scaled(value, times):
        if isinstance(value, dict):
            return {rank: scaled(each, times) for rank, each in value.items()}
        return value and value * times

    rates = {key: scaled(value, by) for key, value in report.items() if key.endswith("_per_s")}
    times = [key for key in report if key.endswith("_s") or key == "seconds"]
    return report | {key: scaled(report[key], 1 / by) for key in times} | rates
