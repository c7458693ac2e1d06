"""Relays the commonest event, one token of plain content or reasoning, without decoding it.

It knows the very bytes that vLLM writes. Anything else takes the ordinary path, so a vLLM that
writes them differently is only slower.
"""

import re
from collections.abc import Callable

import msgspec

from gateway.relay.commit_point import CommitPoint
from gateway.relay.stitched.usage import Usage

# Text that does not end in U+FFFD; or none, as when a token is only a part of a character.
_TEXT = rb'"[^"\\\n]*+(?:\\[^u\n][^"\\\n]*+)*+(?<!\xef\xbf\xbd)"'
_DETAILS = rb'(?:,"completion_tokens_details":(?:null|\{[^{}\n]*+\}))?\}'
_END = b',"kv_transfer_params":null}\n\n'
_PLAIN = re.compile(
    rb'data: \{"id":"[^"\\]*+","object":"[a-z._]++","created":\d++,'
    rb'(?P<choice>"model":"[^"\\]*+","choices":\[\{"index":0,'
    rb'(?:"delta":\{(?:(?:"content":null,)?"(?P<field>c|r)(?:ontent|easoning)":(?P<delta>%b)'
    rb'(?:,"reasoning":null)?)?\}|"text":(?P<text>%b)),'
    rb'"logprobs":null,"finish_reason":null,(?:"stop_reason":null,"prompt_token_ids":null,)?'
    rb'"token_ids":)\[(?P<token>\d{1,9})\](?P<choice_end>(?:,"weight_versions":null)?\}\]),'
    rb'"usage":\{"prompt_tokens":\d++,"total_tokens":(?P<total>\d{1,10}),'
    rb'"completion_tokens":(?P<count>\d{1,9})%b%b' % (_TEXT, _TEXT, _DETAILS, re.escape(_END))
).fullmatch
_IS_TEXT, _IS_END = re.compile(_TEXT).fullmatch, re.compile(_DETAILS + re.escape(_END)).fullmatch
_MOST_DIGITS, _NO_TEXT = 9, len(b'""')


class PlainTokens:
    """Each call on this path shows in the CPU per event, so it does its own bookkeeping.

    A leg's events differ only in their text, their token and their counts. So the first is read by
    the pattern, and the rest are compared with it, which is quicker.
    """

    def __init__(
        self,
        envelope: dict[str, object],
        commit: CommitPoint,
        usage: Usage,
        before: bytes,
        after: bytes,
        write: Callable[[bytes], bytes] | None = None,
    ) -> None:
        """The last three are the form's `PlainToken`."""
        self._envelope, self._commit, self._usage = envelope, commit, usage
        self._translates, self._before, self._after = bool(before or write), before, after
        self._write = write
        self._field = commit.kind[:1].encode()
        self._said = commit.said.fields[commit.kind]
        # What the leg's events have before their text, between it and the token, and after that.
        self._start, self._middle, self._counts = b"", b"?", b"?%d%d"
        self._leg_prompt = 0

    def take(self, event: bytes) -> bytes | None:
        """The client's event, if this is the leg's next token and plain. With no text, empty."""
        usage, commit = self._usage, self._commit
        nth = usage.by_choice[0] + 1
        start, _, rest = event.partition(self._middle)
        token, _, end = rest.partition(b"]")
        counts = self._counts % (self._leg_prompt + nth, nth)
        if not (
            end.startswith(counts)
            and _IS_END(end, len(counts))
            and (quoted := start.removeprefix(self._start)) != start
            and _IS_TEXT(quoted)
            and token.isdigit()
            and len(token) <= _MOST_DIGITS
        ):
            if (found := self._read(event, nth)) is None:
                return None
            quoted, token = found
        usage.by_choice[0] = nth
        usage.completion_tokens += 1
        if len(quoted) <= _NO_TEXT:
            commit.held_ids.append(int(token))
            return b""
        if self._field == b"r":
            commit.reasoning_tokens += len(commit.held_ids) + 1
        if commit.held_ids:
            commit.ids.extend(commit.held_ids)
            commit.held_ids = []
        commit.ids.append(int(token))
        self._said += quoted[1:-1]
        commit.in_doubt = False
        return write(quoted) if (write := self._write) else self._before + quoted + self._after

    def _read(self, event: bytes, nth: int) -> tuple[bytes, bytes] | None:
        """Its text and its token."""
        if (match := _PLAIN(event)) is None:
            return None
        field, delta, text, token, count = match.group("field", "delta", "text", "token", "count")
        if int(count) != nth or (field and field != self._field):
            return None
        if delta or text:
            self._learn(event, match, *match.span("delta" if delta else "text"))
        return delta or text or b"", token

    def _learn(self, event: bytes, match: re.Match[bytes], start: int, end: int) -> None:
        self._start, self._middle = event[:start], event[end : match.start("token")]
        before_total = event[match.start("choice_end") : match.start("total")]
        self._counts = before_total + b'%d,"completion_tokens":%d'
        self._leg_prompt = int(match["total"]) - int(match["count"])
        if not self._translates:
            head = {key: self._envelope[key] for key in ("id", "object", "created")}
            choice = event[match.start("choice") : start]
            self._before = b"data: %b,%b" % (msgspec.json.encode(head)[:-1], choice)
            self._after = b"%bnull%b%b" % (self._middle[:-1], match["choice_end"], _END)
