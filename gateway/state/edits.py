"""Changes made through /admin, version 2. Of two changes to one backend, the later stands."""

from time import time
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

# Each version has a key of its own, so that no replica overwrites what it cannot read.
EDITS_KEY, VERSION_1_KEY = "edits:v2", "edits"
# They outlast a restart of every replica, but not a long absence.
KEPT_SECONDS = 3600.0
MAX_EDITS = 16_384


class Edit(msgspec.Struct, frozen=True):
    # Unix milliseconds, but always after every edit that its maker had seen: clocks may differ.
    stamp: int = 0
    drain: Literal["all", "new_sessions"] | None = None
    removed: bool = False
    # Its settings, if it was added.
    backend: dict[str, Any] | None = None
    # Unix time from which its answers that cannot be cut are made again elsewhere.
    evict_at: float | None = None


class Edits(msgspec.Struct):
    version: int = 2
    by_name: dict[str, Edit] = {}

    def change(self, name: str, **changes: Any) -> None:
        stamp = max([int(time() * 1000), *(edit.stamp + 1 for edit in self.by_name.values())])
        edit = replace(self.by_name.get(name, Edit()), stamp=stamp, **changes)
        self.merge(Edits(by_name={name: edit}))

    def merge(self, other: "Edits") -> bool:
        """Returns whether anything was new."""
        before = dict(self.by_name)
        for name, edit in other.by_name.items():
            if edit != (ours := before.get(name)) and (not ours or _order(edit) > _order(ours)):
                self.by_name[name] = edit
        if len(self.by_name) > MAX_EDITS:
            by_worth = sorted(self.by_name.items(), key=lambda item: _worth(item[1]))
            self.by_name = dict(by_worth[-MAX_EDITS:])
        return self.by_name != before


def read_edits(record: bytes) -> Edits:
    """Of either version. Raises `msgspec.DecodeError`."""
    edits = msgspec.json.decode(record, type=Edits)
    if edits.version != 1:
        return edits
    # Version 1 kept a drain of new sessions under a name of its own, and any later edit ended it.
    old, by_name = msgspec.json.decode(record).get("by_name"), {}
    for name, edit in edits.by_name.items():
        if (partial := edits.by_name.get(f"{name} new sessions", edit)).stamp > edit.stamp:
            by_name[name] = replace(edit, stamp=partial.stamp, drain="new_sessions")
        elif not name.endswith(" new sessions"):
            by_name[name] = replace(edit, drain="all" if old[name].get("drained") else None)
    return Edits(by_name=by_name)


def _order(edit: Edit) -> tuple[int, bytes]:
    return edit.stamp, msgspec.json.encode(edit, order="sorted")


def _worth(edit: Edit) -> tuple[bool, int]:
    return not edit.removed and bool(edit.drain or edit.backend), edit.stamp
