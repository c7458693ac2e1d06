"""Which of a model's answers can be cut, and so can move or fail over in mid-answer."""

from gateway.backends.continuation import Continuation, Defaults
from gateway.config import Settings
from gateway.doctor.findings import Finding
from gateway.doctor.reached import Reached
from gateway.prompts.seams import TURNED_OFF, UNTOLD_DEFAULTS, common_continuation

_FLAGS = "--tool-call-parser, --reasoning-parser and --generation-config"
_STILL = "Other answers are still handed off, and are made again if their backend dies."


def check(settings: Settings, fleet: list[Reached]) -> list[Finding]:
    model, facts = fleet[0].model, [reached.server.facts for reached in fleet]
    if not facts[0].dialect.has_seams or facts[0].opaque:
        return []
    if model in settings.models and not settings.models[model].cuts:
        return [Finding("skipped", "cuts", model, TURNED_OFF)]
    server, why_not = common_continuation(frozenset(each.continuation for each in facts))
    if why_not:
        fix = f"Give all the same {_FLAGS}, and run this again once they are idle."
        return [Finding("warning", "cuts", model, f"no answer is cut: {why_not}", fix)]
    if limit := _limit(server):
        return [Finding("warning", "cuts", model, limit, _STILL)]
    return [Finding("ok", "cuts", model, f"answers can be cut{_carried(server.defaults)}")]


def _limit(server: Continuation) -> str | None:
    if server.defaults is None:
        return f"no answer is cut: {UNTOLD_DEFAULTS}"
    if server.why_not_chat:
        return f"no chat is cut: {server.why_not_chat}"
    if server.defaults.presence_penalty:
        return (
            "only requests that set presence_penalty to 0 are cut: the backends default to another"
        )
    if server.defaults.frequency_penalty and not server.defaults.bias_is_exact:
        return "only requests that set frequency_penalty to 0 are cut: it cannot be carried over"
    if server.why_not_with_tools:
        return f"no chat with tools is cut: {server.why_not_with_tools}"
    return None


def _carried(defaults: Defaults | None) -> str:
    limit = defaults and (defaults.token_cap or defaults.token_limit)
    return f", keeping to the backends' limit of {limit} tokens" if limit else ""
