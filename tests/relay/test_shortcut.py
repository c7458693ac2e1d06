"""The shortcut compares a leg's events with its first. It must pass nothing more for that."""

from random import Random

import pytest

from gateway.apis.form import Form
from gateway.relay.commit_point import CommitPoint
from gateway.relay.stitched.shortcut import PlainTokens
from gateway.relay.stitched.usage import Usage

ENVELOPE = {"id": "ours", "object": "chat.completion.chunk", "created": 7}
EVENT = (
    b'data: {"id":"leg","object":"chat.completion.chunk","created":1,"model":"100%%","choices":'
    b'[{"index":0,"delta":{"%b":"%b"},"logprobs":null,"finish_reason":null,"token_ids":[%d]}],'
    b'"usage":{"prompt_tokens":5,"total_tokens":%d,"completion_tokens":%d%b},'
    b'"kv_transfer_params":null}\n\n'
)


def event(kind, nth, text=b" tide"):
    details = b',"completion_tokens_details":{"reasoning_tokens":%d}' % nth
    return EVENT % (kind.encode(), text, 300 + nth, 5 + nth, nth, details * (kind == "reasoning"))


def shortcut_after(kind, tokens):
    commit, usage = CommitPoint(Form(), print), Usage()
    commit.kind, usage.by_choice[0] = kind, tokens
    return PlainTokens(ENVELOPE, commit, usage, b"", b""), commit


@pytest.mark.parametrize("kind", ["content", "reasoning"])
def test_only_a_legs_first_event_needs_the_pattern(kind, monkeypatch):
    shortcut, commit = shortcut_after(kind, 1)
    assert shortcut.take(event(kind, 2))
    monkeypatch.setattr("gateway.relay.stitched.shortcut._PLAIN", None)
    for nth in range(3, 12):
        assert shortcut.take(event(kind, nth, rb"a\n\"]")) == (
            b'data: {"id":"ours","object":"chat.completion.chunk","created":7,"model":"100%%",'
            rb'"choices":[{"index":0,"delta":{"%b":"a\n\"]"},"logprobs":null,"finish_reason":null,'
            b'"token_ids":null}],"kv_transfer_params":null}\n\n' % kind.encode()
        )
    assert list(commit.ids) == list(range(302, 312))


@pytest.mark.parametrize("kind", ["content", "reasoning"])
def test_a_damaged_event_is_judged_as_if_it_were_the_first(kind):
    random, taken = Random(1), 0
    for _ in range(1500):
        damaged = bytearray(event(kind, 3))
        at = random.randrange(len(damaged))
        damaged[at : at + random.choice([0, 1, 9, 400])] = random.choice(
            [b"", b"0", b"0123456789", b'"', b"\\", b"]", b"\n", b",1", "\ufffd".encode()]
        )
        (taught, ours), (fresh, theirs) = shortcut_after(kind, 1), shortcut_after(kind, 2)
        taught.take(event(kind, 2))
        result = taught.take(bytes(damaged))
        assert result == fresh.take(bytes(damaged))
        assert ours.ids[1:] == theirs.ids
        taken += result is not None
    assert 20 < taken < 500
