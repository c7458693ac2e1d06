"""The answer of a route that passes through: its bytes, of whatever type, and nothing read."""

from dataclasses import replace

from gateway.backends.connectors.base import Connector
from gateway.relay.answer import Answer, Check, Json
from gateway.relay.commands import CountTokens, OpenLeg, Send


class RawAnswer(Answer):
    why_uncut = "its route passes through"

    def __init__(self, leg: OpenLeg) -> None:
        super().__init__()
        self._leg = leg
        self.restart()

    def restart(self) -> None:
        # The whole answer, or the last events of a stream; and the number of events.
        self.ending, self.events, self._last = b"", 0, b""

    def leg(self, backend: str, exporter: Connector | None) -> OpenLeg:
        return replace(self._leg, backend=backend)

    def take(self, chunk: Json, data: bytes) -> Check[None] | None:
        self.started = self.sent = True
        self.ending, self._last = self._last + data, data
        self.events += data.count(b"data:")
        self.commands += CountTokens(1), Send(data)
        return None

    def take_whole(self, data: bytes) -> Check[None] | None:
        """After a stream, `data` is whatever followed its last whole event."""
        self.finished = True
        if self.sent:
            self.take({}, data)
        else:
            self.ending = data
        return None

    def close(self) -> bytes | None:
        return None if self.sent else self.ending
