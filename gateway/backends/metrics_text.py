"""Reads the few series that we need from a backend's Prometheus text."""

import re
from math import isfinite

Sample = tuple[dict[str, str], float]

_LABEL = re.compile(r'(\w{1,200})="((?:[^"\\]|\\.){0,2000})"')
_MAX_LINE = 20_000


def samples(text: str, name: str, engine: str | None = None) -> list[Sample]:
    """Finds one metric without parsing the rest, which is most of vLLM's 72 KB."""
    found: list[Sample] = []
    text = f"\n{text}\n"
    start = text.find(f"\n{name}")
    while start >= 0:
        end = text.find("\n", start + 1)
        line = text[start + 1 + len(name) : end]
        labels, _, rest = line.rpartition("}")
        if line.startswith(("{", " ")) and len(line) < _MAX_LINE:
            try:
                if isfinite(value := float(rest.split()[0])):
                    found.append((dict(_LABEL.findall(labels)), value))
            except (ValueError, IndexError):
                pass
        start = text.find(f"\n{name}", end)
    return [sample for sample in found if engine in (None, sample[0].get("engine"))]


def largest(text: str, name: str, engine: str | None = None) -> float | None:
    """With several API processes each has a series, and all but one read 0."""
    values = [value for _, value in samples(text, name, engine)]
    return min(max(*values, 0.0), 1e15) if values else None


def count(text: str, name: str, engine: str | None = None) -> int | None:
    return None if (value := largest(text, name, engine)) is None else int(value)


def share(text: str, name: str, engine: str | None = None) -> float | None:
    return None if (value := largest(text, name, engine)) is None else min(value, 1.0)


def has_series(text: str, prefix: str) -> bool:
    """A metric that is only declared, in a comment, does not count."""
    return f"\n{prefix}" in f"\n{text}"
