"""Reads settings from YAML, and lays flags over them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from gateway.config.reading import read_text
from gateway.config.settings import Settings
from gateway.config.values import tidy_key, validate
from gateway.errors import UsageError

MAX_DEPTH, MAX_ALIASED = 32, 200_000


def load_settings(path: Path | None, overrides: Mapping[str, Any]) -> Settings:
    values = read_yaml(path) if path else {}
    if path and str(values.get("version")) != "1":
        raise UsageError(f"{path}: version: must be 1")
    return validate(Settings, _merge(values, overrides))


class _Loader(yaml.SafeLoader):
    _depth = _aliased = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Aliases of aliases can stand for billions of values."""
        mark, alias = self.get_mark(), self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        pending = [node] if alias else []
        while pending:
            self._aliased += 1
            if self._aliased > MAX_ALIASED:
                raise yaml.MarkedYAMLError(problem="aliases repeat too much", problem_mark=mark)
            each = pending.pop()
            if isinstance(each, yaml.MappingNode):
                pending += [value for _, value in each.value]
            elif isinstance(each, yaml.SequenceNode):
                pending += each.value
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML lets a repeated key silently replace the first."""
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if tidy_key(key.value) in seen:
                    problem = f"{key.value!r:.60} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(tidy_key(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 0123 as octal and 1:30 as 90, which would change a key. Pydantic reads the text.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_yaml(path: Path) -> dict[str, Any]:
    values = parse_yaml(path, read_text(path))
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold keys and values, starting with version: 1")
    return {tidy_key(key): value for key, value in values.items()}


def parse_yaml(path: Path, text: str) -> Any:
    try:
        return yaml.load(text.expandtabs(2).replace("\u00a0", " "), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not a mix of tabs and spaces" if "\n\t" in text else ""
        if "${" in "".join(text.splitlines()[line - 1 : line]):
            hint = "; ${NAME} is not expanded, so write a secret as {env: NAME}"
        raise UsageError(f"{path}, line {line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, TypeError):
        raise UsageError(f"{path} is not a YAML file") from None


def _merge(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, value in overrides.items():
        below = merged.pop(next((k for k in merged if tidy_key(k) == key), key), None)
        both = isinstance(value, dict) and isinstance(below, dict)
        merged[key] = _merge(below, value) if both else value
    return merged
