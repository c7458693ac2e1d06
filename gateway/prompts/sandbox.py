"""Where a chat template runs."""

from typing import Any

from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

_OF_EVERY_DICT = frozenset(dir(dict))
_PLACES = frozenset(("first", "last", "index", "index0"))


class Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's checks of `message.role` and `loop.first` take most of a template's time."""
        if type(obj) is dict and attribute in obj and attribute not in _OF_EVERY_DICT:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _PLACES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)
