"""Doctor names each door that is open, and each that would now be closed."""

import pytest

from gateway.config import Settings, validate
from gateway.doctor import exposure, reach
from tests.support.engines import start_engine

TENANTS = {name: {"keys": [name]} for name in ("red", "blue")}


async def found(**values):
    settings = validate(Settings, values)
    _, backends = await reach.check(settings) if settings.backends else (None, [])
    findings = await exposure.check(settings, [[each] for each in backends])
    for each in backends:
        each.server.close()
    return [(finding.status, f"{finding.detail} {finding.fix}") for finding in findings]


@pytest.mark.parametrize(
    ("values", "status", "words"),
    [
        ({"host": "0.0.0.0"}, "failed", "--no-auth"),
        ({"host": "0.0.0.0", "no_auth": True}, "warning", "--api-key"),
        ({"tenants": TENANTS}, "warning", "--metrics-key"),
        ({"redis": "redis://cache:6379"}, "warning", "--requirepass"),
    ],
)
async def test_a_door_is_named(values, status, words):
    ((given, text),) = await found(**values)
    assert given == status and words in text


async def test_closed_doors_draw_no_word():
    closed = {"tenants": TENANTS, "metrics_key": "m", "redis": "redis://:pw@cache"}
    assert not await found(host="0.0.0.0", **closed)


@pytest.mark.parametrize(("name", "fails"), [("ollama", True), ("sglang", False)])
async def test_tenants_that_would_be_refused_are_named(stack, name, fails):
    backends = [(await start_engine(stack, name)).url]
    findings = await found(backends=backends, tenants=TENANTS, metrics_key="m")
    assert [status for status, text in findings if "403" in text] == ["failed"] * fails


async def test_so_is_one_that_reaches_the_model_only_through_a_split(stack):
    backends = [(await start_engine(stack, "tgi")).url]
    tenants = TENANTS | {"red": {"keys": ["red"], "models": ["prod"]}}
    findings = await found(backends=backends, tenants=tenants, splits={"prod": {"m": 1}})
    assert [status for status, text in findings if "403" in text] == ["failed"]
