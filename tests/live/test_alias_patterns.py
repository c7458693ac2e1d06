"""An alias that ends in a star never takes a name that is another model's."""

import pytest

from tests.support.stack import chat


@pytest.mark.virtual_time
async def test_a_model_that_is_away_or_has_just_been_loaded_is_not_served_by_another(stack):
    models = {"emulated": {"aliases": ["*"]}, "other": {"aliases": ["big"]}}
    (backend,) = await stack.fleet(1, models=models, timeouts={"probe_interval": "1h"})
    backend.set_adapters("tuned")
    replies = [await stack.post(chat(model=name)) for name in ("tuned", "other", "big", "any")]
    assert [reply.json().get("model") for reply in replies] == ["tuned", None, None, "emulated"]
