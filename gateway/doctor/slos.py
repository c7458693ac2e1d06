"""The SLOs are possible at all: an idle backend can meet them."""

from math import ceil, inf

from gateway.config import Settings
from gateway.doctor.findings import Finding
from gateway.doctor.reached import Reached
from gateway.scheduling.speed import Speed
from gateway.scheduling.types import Slo

_SPEED_UP = "make vLLM faster with --tensor-parallel-size or --quantization"


def check(settings: Settings, fleet: list[Reached]) -> list[Finding]:
    timed = [reached for reached in fleet if reached.step_seconds and len(reached.prefills) == 2]
    if not timed:
        return []
    quickest = min(timed, key=lambda reached: reached.step_seconds or inf)
    in_use = {"chat", *(tenant.usual_class for tenant in settings.tenants.values())}
    classes = settings.slo_classes(quickest.model).values()
    in_use |= {*settings.classes, *(n for model in settings.models.values() for n in model.classes)}
    return [_judge(slo, quickest) for slo in classes if not slo.is_batch and slo.name in in_use]


def _judge(slo: Slo, reached: Reached) -> Finding:
    subject, step = f"class {slo.name} on {reached.model}", reached.step_seconds or 0.0
    (few, least), (many, most) = reached.prefills
    per_token = max(most - least, 1e-6) / max(many - few, 1)
    if slo.is_auto:
        slo = Speed(max(step, 1e-6), 0.0, per_token, 0.0).for_short_prompts(slo)
    for name, wanted, possible in (("tpot", slo.tpot, step), ("ttft", slo.ttft, least)):
        if possible > wanted:
            where = f"--{name}-slo " if slo.name == "chat" else f"classes.{slo.name}.{name}: "
            detail = (
                f"its {name.upper()} is {_ms(wanted)}, and an idle backend takes {_ms(possible)}"
            )
            fix = f"Set {where}{ceil(possible * 200) * 10}ms, or {_SPEED_UP}."
            return Finding("failed", "slo", subject, detail, fix)
    earned = slo.ttft_per_1k / 1000
    spare = slo.ttft + few * earned - least
    fits = min(few + spare / max(per_token - earned, 1e-12), reached.context)
    detail = f"a step takes {_ms(step)}; prompts of up to about {fits:.0f} tokens can be on time"
    if slo.auto_ttft:
        more = f"{_ms(slo.ttft_per_1k)} for each 1,000 new tokens"
        detail = f"a step takes {_ms(step)}; auto comes to a TTFT of {_ms(slo.ttft)} plus {more}"
    if slo.auto_tpot:
        detail += f"{', and' if slo.auto_ttft else '; auto comes to'} a TPOT of {_ms(slo.tpot)}"
    return Finding("ok", "slo", subject, detail)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.0f} ms"
