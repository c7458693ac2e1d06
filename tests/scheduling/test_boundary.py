"""Nothing outside `scheduling/` reaches past the scheduler."""

import ast
from pathlib import Path

import gateway

ROOT = Path(gateway.__file__).parent
PUBLIC = {
    *("scheduler", "job", "spec", "speed", "decisions", "types", "snapshot", "policies"),
    *("replicas.mirror", "replicas.reports"),
}
INSIDE = ("scheduler.ledger", "scheduler.view", "scheduler.policy")
# Other routers' policies, which the simulator plugs in.
POLICIES = tuple(
    f"lab/simulation/{n}.py" for n in ("baselines", "session_baselines", "deployments")
)


def reaches_past(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gateway.scheduling"):
            if node.module.removeprefix("gateway.scheduling.") not in PUBLIC:
                yield node.module
        elif isinstance(node, ast.Attribute) and ast.unparse(node).endswith(INSIDE):
            yield ast.unparse(node)


def test_only_the_scheduler_and_its_plain_data_are_used_from_outside():
    assert len([*reaches_past("from gateway.scheduling.load import x; a.scheduler.view")]) == 2
    found = [
        (name, what)
        for path in ROOT.rglob("*.py")
        if not (name := path.relative_to(ROOT).as_posix()).startswith(("scheduling/", *POLICIES))
        for what in reaches_past(path.read_text())
    ]
    assert not found
