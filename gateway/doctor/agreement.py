"""The backends of one model have the same version, context and tokenizer."""

import asyncio
from collections.abc import Iterable

import msgspec

from gateway.apis import CHAT
from gateway.apis.body import Body
from gateway.backends.legs import Leg, Purpose
from gateway.config import Settings
from gateway.doctor.findings import Finding
from gateway.doctor.reached import CallFailed, Reached
from gateway.prompts.counting import load_tokenizer

_SAMPLE = [{"role": "user", "content": "Héllo,  wörld! 12345\n\tdef f(x): return 날씨 ☔"}]
_DOWNLOAD_SECONDS = 20.0
_SAME_VERSION = "Run one version of vLLM on all: NIXL refuses a peer of another."
_SAME_PATH = (
    "Give all the same `vllm serve MODEL`, letter for letter: NIXL refuses a peer whose path to "
    "the weights differs. If only the path does, mount or link them at one path on every host."
)


async def check(settings: Settings, fleets: list[list[Reached]]) -> list[Finding]:
    findings = []
    unlisted = [fleet[0].model for fleet in fleets if fleet[0].model not in settings.models]
    if len({fleet[0].model for fleet in fleets}) > 1 and unlisted:
        fix = "For one model, give all the same --served-model-name. For several, list models."
        detail = f"they differ: {_who((f[0].model, f[0]) for f in fleets)}"
        findings.append(Finding("warning", "model", "backends", detail, fix))
    for fleet in fleets:
        if fleet[0].server.facts.dialect.has_seams:
            findings += [*_compare(fleet), await _tokenizers(settings, fleet)]
    return findings


def _compare(fleet: list[Reached]) -> list[Finding]:
    def same(check: str, values: list[object], fix: str) -> Finding:
        if len(set(map(str, values))) == 1:
            return Finding("ok", check, fleet[0].model, f"all have {values[0]}")
        detail = f"they differ: {_who(zip(values, fleet, strict=True))}"
        return Finding("failed", check, fleet[0].model, detail, fix)

    return [
        same("version", [p.server.facts.version for p in fleet], _SAME_VERSION),
        same("model", [p.server.settings.kv_group or p.root for p in fleet], _SAME_PATH),
        same("context", [p.context for p in fleet], "Give all the same --max-model-len."),
    ]


async def _tokenizers(settings: Settings, fleet: list[Reached]) -> Finding:
    model = fleet[0].model
    chat = msgspec.json.encode({"model": model, "messages": _SAMPLE})
    leg = Leg(Purpose.QUESTION, "/tokenize", chat)
    try:
        ids = [tuple((await p.send(leg)).get("tokens") or ()) for p in fleet]
    except CallFailed as error:
        return Finding("skipped", "tokenizer", model, f"/tokenize failed on a chat: {error}")
    if len(set(ids)) > 1:
        kinds = [
            f"{len(each)} tokens (#{list(dict.fromkeys(ids)).index(each) + 1})" for each in ids
        ]
        detail = f"one chat gives different ids: {_who(zip(kinds, fleet, strict=True))}"
        fix = "Give all the same --tokenizer and --chat-template."
        return Finding("failed", "tokenizer", model, detail, fix)
    source = settings.tokenizer_for(model, str(fleet[0].root))
    if source is None:
        return Finding(
            "ok", "tokenizer", model, "the backends agree; the gateway is set to load none"
        )
    ours = await _own_count(source, Body(CHAT, chat))
    if ours == len(ids[0]):
        return Finding("ok", "tokenizer", model, "the backends and the gateway agree")
    detail = f"counts {ours} tokens, not {len(ids[0])}" if ours else "cannot be loaded"
    fix = "Give --tokenizer a folder with the backends' tokenizer.json and chat template."
    return Finding(
        "warning", "tokenizer", model, f"the gateway's own {detail}, so it will estimate", fix
    )


async def _own_count(source: str, body: Body) -> int | None:
    counts: list[int | None] = []
    thread = load_tokenizer(
        source, lambda tokenizer: counts.append(tokenizer.count(body) if tokenizer else None)
    )
    await asyncio.to_thread(thread.join, _DOWNLOAD_SECONDS)
    return counts[0] if counts else None


def _who(values: Iterable[tuple[object, Reached]]) -> str:
    """Each value, with the first backend that has it."""
    first: dict[str, str] = {}
    for value, reached in values:
        first.setdefault(str(value), reached.name)
    return ", ".join(f"{value} on {name}" for value, name in first.items())
