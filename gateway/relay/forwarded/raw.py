"""The answer of a route that passes through: its bytes, of whatever type, and nothing read."""

from dataclasses import replace

from gateway.apis.form import Form
from gateway.backends.connectors.base import Connector
from gateway.backends.legs import Asking, Json, Leg
from gateway.relay.answer import Answer
from gateway.relay.commands import CountTokens, Send
from gateway.relay.commit_point import CommitPoint
from gateway.relay.resume.base import Resume


class RawAnswer(Answer):
    def __init__(self, leg: Leg) -> None:
        super().__init__()
        self._leg, self.resume = leg, Resume("its route passes through")
        self.restart()

    def restart(self) -> None:
        self.commit = CommitPoint(Form(), self.commands.append)
        # The whole answer, or the last events of a stream; and the number of events.
        self.ending, self.events, self._last = b"", 0, b""

    def leg(self, backend: str, exporter: Connector | None) -> Leg:
        return replace(self._leg, backend=backend)

    def take(self, chunk: Json, data: bytes) -> Asking[None] | None:
        self.commit.has_begun = True
        self.ending, self._last = self._last + data, data
        self.events += data.count(b"data:")
        self.commands += CountTokens(1), Send(data)
        return None

    def take_whole(self, data: bytes) -> Asking[None] | None:
        """After a stream, `data` is whatever followed its last whole event."""
        self.commit.is_final = True
        if self.commit.is_sent:
            self.take({}, data)
        else:
            self.ending = data
        return None

    def close(self) -> bytes | None:
        return None if self.commit.is_sent else self.ending
