"""Whether any fleet could meet the SLOs."""

from collections.abc import Sequence
from statistics import fmean

from gateway.lab.goodput import GOODPUT_SHARE
from gateway.lab.hardware.profile import Profile
from gateway.lab.outcomes import percentile
from gateway.lab.workloads.base import Request, with_cached_tokens


def why_impossible(requests: Sequence[Request], profile: Profile) -> str | None:
    """Says so if too many requests would miss even with a backend each, and what could be met."""
    longest = min(profile.max_model_len, profile.kv_tokens)
    too_long = [r.prompt + r.output > longest for r in requests]
    if fmean(too_long) > 1 - GOODPUT_SHARE:
        return (
            f"{fmean(too_long):.0%} of the requests are longer than its {longest:,}-token context"
        )
    ttfts, tpots, late, slow = [], [], [], []
    for request, cached in with_cached_tokens(requests):
        fresh = max(request.prompt - cached, 1)
        ttfts.append(profile.step_seconds(fresh, 1, fresh * (cached + fresh / 2), 0))
        step = profile.step_seconds(
            1 + profile.draft_tokens, 1, 0, request.prompt + request.output / 2
        )
        tpots.append(step / profile.tokens_per_step)
        late.append(ttfts[-1] > request.slo.ttft + request.slo.ttft_per_1k * fresh / 1000)
        slow.append(request.output > 1 and tpots[-1] > request.slo.tpot)
    missing = fmean(map(max, late, slow, too_long))
    if missing <= 1 - GOODPUT_SHARE:
        return None
    ttft, tpot = (1000 * (percentile(times, 0.95) or 0) for times in (ttfts, tpots))
    return (
        f"{missing:.0%} of the requests would miss even on an idle backend, where 95% get "
        f"a TTFT of {ttft:,.0f} ms and a TPOT of {tpot:,.0f} ms"
    )
