"""Changes made through /admin, version 1. Of two changes to one backend, the later stands."""

from time import time
from typing import Any

import msgspec

EDITS_KEY = "edits"
# They outlast a restart of every replica, but not a long absence.
KEPT_SECONDS = 3600.0
MAX_EDITS = 16_384


class Edit(msgspec.Struct, frozen=True):
    # Unix milliseconds, but always after every edit that its maker had seen: clocks may differ.
    stamp: int = 0
    drained: bool = False
    removed: bool = False
    # Its settings, if it was added.
    backend: dict[str, Any] | None = None


class Edits(msgspec.Struct):
    version: int = 1
    by_name: dict[str, Edit] = {}

    def change(self, name: str, **changes: Any) -> None:
        stamp = max([int(time() * 1000), *(edit.stamp + 1 for edit in self.by_name.values())])
        edit = msgspec.structs.replace(self.by_name.get(name, Edit()), stamp=stamp, **changes)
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


def _order(edit: Edit) -> tuple[int, bytes]:
    return edit.stamp, msgspec.json.encode(edit, order="sorted")


def _worth(edit: Edit) -> tuple[bool, int]:
    return not edit.removed and (edit.drained or edit.backend is not None), edit.stamp
