"""Relays the commonest event, one token of plain text, without decoding it.

It knows the very bytes that vLLM writes. Anything else takes the ordinary path, so a vLLM that
writes them differently is only slower.
"""

import re

import msgspec

# Some text, which does not end in U+FFFD.
_TEXT = rb'"(?:[^"\\\n]|\\[^u\n])++(?<!\xef\xbf\xbd)"'
_PLAIN = re.compile(
    rb'data: \{"id":"[^"\\]*+","object":"[a-z._]++","created":\d++,'
    rb'("model":"[^"\\]*+","choices":\[\{"index":0,(?:"delta":\{"content":%b\}|"text":%b),'
    rb'"logprobs":null,"finish_reason":null,(?:"stop_reason":null,"prompt_token_ids":null,)?'
    rb'"token_ids":)\[(\d{1,9})\]((?:,"weight_versions":null)?\}\]),'
    rb'"usage":\{"prompt_tokens":\d++,"total_tokens":\d++,"completion_tokens":(\d{1,9})'
    rb'(?:,"completion_tokens_details":(?:null|\{[^{}\n]*+\}))?\}'
    rb'(,"kv_transfer_params":null\}\n\n)' % (_TEXT, _TEXT)
).fullmatch


class Shortcut:
    def __init__(self, envelope: dict[str, object]) -> None:
        head = {key: envelope[key] for key in ("id", "object", "created")}
        self._head = b"data: %b," % msgspec.json.encode(head)[:-1]

    def rewrite(self, event: bytes, nth: int) -> tuple[bytes, int] | None:
        """The event as the client should have it, and its token, if it is the leg's `nth`."""
        match = _PLAIN(event)
        if match is None:
            return None
        choice, token, choice_end, count, end = match.groups()
        if int(count) != nth:
            return None
        return b"".join((self._head, choice, b"null", choice_end, end)), int(token)
