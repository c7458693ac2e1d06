"""Matches stop strings as vLLM does, but across seams."""


class StopMatcher:
    def __init__(self, stops: tuple[str, ...], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._longest = max(map(len, stops))
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""

    def feed(self, text: str, armed: bool) -> tuple[str, str | None]:
        """Returns the text that may go out, and the stop that ends the answer, if one does.

        Until `min_tokens` have come it is not `armed`, but a stop may still begin there.
        """
        old, text = len(self._held), self._held + text
        if armed:
            found = [(text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops]
            ends = [(start + len(stop), start, stop) for start, stop in found if start >= 0]
            if ends:
                end, start, stop = min(ends, key=lambda each: each[0])
                self._held = ""
                return text[: end if self._keep_stop else start], stop
        cut = self._possible_start(text)
        self._held = text[cut:]
        return text[:cut], None

    def would_stop(self, text: str) -> bool:
        return any(stop in self._held + text for stop in self._stops)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _possible_start(self, text: str) -> int:
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[start] in self._first_characters:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
