"""The longest prompt that doctor says can be on time."""

from types import SimpleNamespace

import pytest

from gateway.config import Settings, validate
from gateway.doctor import slos


@pytest.mark.parametrize(("per_1k", "tokens"), [("off", 10_000), ("50ms", 20_000), ("1s", 64_000)])
def test_it_counts_the_time_that_a_prompt_earns(per_1k, tokens):
    settings = validate(Settings, {"classes": {"chat": {"ttft": "1s", "ttft_per_1k": per_1k}}})
    prefills = (100, 0.01), (8000, 0.8)
    backend = SimpleNamespace(model="m", context=64_000, step_seconds=0.01, prefills=prefills)
    (finding,) = slos.check(settings, [backend])
    assert f"up to about {tokens} tokens" in finding.detail
