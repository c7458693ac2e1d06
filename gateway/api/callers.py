"""What a client says of itself: its user, and its session. None of it can fail a request."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from gateway.apis.body import Body
from gateway.apis.fields import read_json
from gateway.scheduling.types import PrefixMark

LONGEST_USER = 128
_LARGEST_FIELD = 8192
_SESSION_HEADERS = (
    *("x-claude-code-session-id", "session-id", "x-opencode-session-id"),
    *("x-session-id", "x-session-affinity"),
)
_AGENT_HEADERS = ("x-claude-code-agent-id", "thread-id")
_FIELDS = ("user", "safety_identifier", "metadata")


class Caller(NamedTuple):
    user: str = ""
    session: str = ""

    def conversation(
        self, tenant: str, headers: Mapping[str, str], prefix: Sequence[PrefixMark]
    ) -> str:
        """The session as the scheduler needs it: one context, which each turn extends.

        Sub-agents and title calls send their parent's id, but their prompts begin otherwise.
        """
        agent = [headers.get(name) for name in _AGENT_HEADERS]
        parts = tenant, self.session, agent, prefix[0][0] if prefix else None
        return blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


UNKNOWN = Caller()


def read_caller(headers: Mapping[str, str], body: Body) -> Caller:
    fields = _FIELDS + body.api.session_fields
    if headers.keys().isdisjoint(_SESSION_HEADERS) and body.fields.keys().isdisjoint(fields):
        return UNKNOWN
    user, identifier, metadata = (_small(body.fields.get(name)) for name in _FIELDS)
    user_id = _member(metadata, "user_id")
    sessions: list[Any] = [headers.get(name) for name in _SESSION_HEADERS]
    # Claude Code's is JSON, which names a session and no user.
    if isinstance(user_id, str) and user_id.startswith("{"):
        sessions.append(_member(_small(user_id.encode()), "session_id"))
        user_id = None
    sessions += [_small(body.fields.get(name)) for name in body.api.session_fields]
    return Caller(_first_text([user, identifier, user_id]), _first_text(sessions))


def _small(raw: Any) -> Any:
    try:
        return read_json(raw) if raw and len(raw) <= _LARGEST_FIELD else None
    except (ValueError, RecursionError):
        return None


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _first_text(values: list[Any]) -> str:
    return next((value for value in values if value and isinstance(value, str)), "")
