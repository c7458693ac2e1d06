"""Times one answer."""

import asyncio
from time import monotonic
from typing import Any

import msgspec

from gateway.backends.faults import FAILED_FINISHES, MALFORMED
from gateway.http.sse import DONE, SseParser
from gateway.http.transport import Break, Receiver
from gateway.lab.outcomes import HUNG_UP

_EVENT_LIMIT = 16 * 2**20


class TimedStream(Receiver):
    """It succeeds only with a finish reason, at least one token, and no error on the way."""

    def __init__(self) -> None:
        self.done = asyncio.Event()
        self.sent = monotonic()
        self.first = self.last = self.stall = 0.0
        self.events = 0
        self.text: list[str] = []
        self.usage: dict[str, Any] = {}
        self.error: str | None = "cut_short"
        self.refusal = b""
        self._parser = SseParser(_EVENT_LIMIT)
        self._status = 0

    @property
    def tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or self.events)

    @property
    def cached(self) -> int | None:
        details = self.usage.get("prompt_tokens_details")
        tokens = details.get("cached_tokens") if isinstance(details, dict) else None
        return tokens if isinstance(tokens, int) and tokens >= 0 else None

    @property
    def tpot(self) -> float:
        return (self.last - self.first) / max(self.tokens - 1, 1)

    def head_came(self, status: int, content_type: bytes) -> None:
        self._status = status
        if status != 200:
            self.error = f"http_{status}"

    def body_came(self, data: bytes) -> None:
        if self._status != 200:
            self.refusal = (self.refusal + data)[:300]
            return
        now = monotonic()
        try:
            for event in self._parser.feed(data):
                if event != DONE and not self.done.is_set():
                    self._take(msgspec.json.decode(event), now)
        except MALFORMED:
            self.fail("bad_data")

    def ended(self) -> None:
        self.done.set()

    def broke(self, how: Break) -> None:
        self.fail(how.value)

    def lose_patience(self) -> None:
        if not (self.events or self.done.is_set()):
            self.fail(HUNG_UP)

    def fail(self, error: str) -> None:
        self.error = error
        self.done.set()

    def _take(self, chunk: dict[str, Any], now: float) -> None:
        if chunk.get("error"):
            return self.fail("error_event")
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or choice.get("message") or {}
            finish = choice.get("finish_reason")
            text = choice.get("text") or delta.get("content") or ""
            other = (
                delta.get("reasoning") or delta.get("reasoning_content") or delta.get("tool_calls")
            )
            if finish in FAILED_FINISHES:
                return self.fail("aborted")
            if text or other or (finish and not self.events):
                self.stall = max(self.stall, now - self.last) if self.events else 0.0
                self.first, self.last = self.first or now, now
                self.events += 1
                self.text.append(text)
            if finish:
                self.error = None


class TimedWhole(TimedStream):
    """An answer that is not streamed, as one event."""

    def __init__(self) -> None:
        super().__init__()
        self._body = bytearray()

    def body_came(self, data: bytes) -> None:
        if self._status != 200:
            return super().body_came(data)
        self._body += data
        if len(self._body) > _EVENT_LIMIT:
            self.fail("bad_data")

    def ended(self) -> None:
        try:
            if self._status == 200 and not self.done.is_set():
                self._take(msgspec.json.decode(self._body), monotonic())
        except MALFORMED:
            self.fail("bad_data")
        super().ended()
