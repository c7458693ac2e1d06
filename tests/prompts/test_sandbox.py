import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from gateway.prompts.sandbox import Sandbox

MESSAGES = [{"role": "user", "items": "mine", "_own": 1, "clear": 2, "__class__": 3}, {}]


@pytest.mark.parametrize(
    "expression",
    [
        *("m.role", "m.absent", "m._own", "m.items is string", "m.clear", "m.__class__"),
        *("loop.first", "loop.last", "loop.index", "loop.index0", "loop._iterator"),
    ],
)
def test_a_template_sees_what_jinjas_own_sandbox_would_show_it(expression):
    source = "{% for m in messages %}{{ " + expression + " }};{% endfor %}"
    ours, theirs = (
        kind().from_string(source).render(messages=MESSAGES)
        for kind in (Sandbox, ImmutableSandboxedEnvironment)
    )
    assert ours == theirs


def test_a_template_cannot_change_a_message():
    with pytest.raises(SecurityError):
        Sandbox().from_string("{{ m.clear() }}").render(m=MESSAGES[0])
