"""Recorded sessions, as their files hold them."""

import gzip
import json

import pytest

from gateway.errors import UsageError
from gateway.lab.workloads import session_files
from gateway.lab.workloads.files import read_workload
from gateway.lab.workloads.sessions import Loop


def request(t, tokens, blocks, out=10, **more):
    return {"t": t, "type": "n", "in": tokens, "out": out, "hash_ids": blocks} | more


SUBAGENT = {"t": 9, "type": "subagent", "requests": [request(0, 130, [7, 8], out=3)]}
SESSION = {
    "block_size": 64,
    "tool_tokens": 100,
    "requests": [
        request(0, 200, [1, 2, 3], api_time=2),
        request(7, 330, [1, 2, 3, 4, 5]),
        SUBAGENT,
        request(20, 150, [1, 6], out=0, think_time=12),
    ],
}
TEXT = json.dumps(SESSION)
COMPACT = {
    "tool_tokens": 100,
    "turns": [
        [0, None, 200, 10, "", 0, [1, 3]],
        [7, 5, 330, 10, "", 3, [4, 2]],
        [20, 12, 150, 0, "", 1, [6, 1]],
    ],
    "subagents": [{"after": 2, "t": 9, "turns": [[0, None, 130, 3, "", 0, [7, 2]]]}],
}
# The tokens in and out, the think time, and the tokens that the session had not had before.
TURNS = [(200, 10, 0, 100), (330, 10, 5, 130), (150, 1, 12, 86)]


def read(tmp_path, data):
    (path := tmp_path / "anything.dat").write_bytes(data.encode() if type(data) is str else data)
    return read_workload(path)


def sizes(session):
    return [(turn.prompt, turn.output, turn.at, turn.added) for turn in session.turns]


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        f"[{TEXT}]",
        "\ufeff" + json.dumps(SESSION, indent=2).replace("\n", "\r\n"),
        TEXT.encode("utf-16"),
        TEXT.replace('"in": 330', '"in": 330.0').replace('"out": 3', '"out": "3"'),
        gzip.compress(json.dumps(COMPACT).encode()),
    ],
)
def test_a_session_has_its_turns_think_times_and_subagents(tmp_path, data):
    (session,) = read(tmp_path, data).sessions()
    ((after, subagent),) = session.subagents
    assert sizes(session) == TURNS
    assert (after, sizes(subagent)) == (2, [(130, 3, 1, 130)])
    first, second, rewritten = (turn.segments for turn in session.turns)
    assert second[:-1] == first and rewritten[0] == (first[0][0], 64)


def test_a_folders_sessions_share_only_their_tools_and_other_files_are_passed_over(tmp_path):
    for name in ("a.json", "B.JSON"):
        (tmp_path / name).write_text(TEXT)
    for name in ("README.md", "._a.json"):
        (tmp_path / name).write_text("Not a session.")
    one, other = read_workload(tmp_path).sessions()
    assert one.segment_names & other.segment_names == {one.turns[0].segments[0][0]}


def test_a_trace_whose_rows_list_turns_is_still_a_trace(tmp_path):
    workload = read(tmp_path, '{"turns": [{}], "input_tokens": 5, "output_tokens": 2}')
    assert not workload.sessions() and workload.sample(1, 1, 0)[0].prompt == 5


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT[:-9], "line 1: not JSON"),
        ("// Mine\n" + TEXT, "line 1: not JSON"),
        (TEXT.replace('"in": 330', '"in": -1'), r"requests\[1\].in"),
        (TEXT.replace('"in": 330', '"in": 1e99'), r"requests\[1\].in"),
        (TEXT.replace('"hash_ids": [1, 6]', '"x": 1'), 'request 4 needs .*"hash_ids"'),
        (TEXT + "\n[3]", "session 2: not a session"),
        ('{"requests": []}', "no session with a turn"),
        ('{"turns": [[0, 0, 10, 1, "", 0, [1, 9999999]]]}', "do not fit"),
        ('{"requests": [' * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, data)


@pytest.mark.parametrize("limit", ["MOST_FILES", "MOST_TURNS", "MOST_SESSION_TURNS", "MOST_BLOCKS"])
def test_too_much_is_refused(tmp_path, monkeypatch, limit):
    for name in "abc":
        (tmp_path / f"{name}.json").write_text(TEXT)
    monkeypatch.setattr(session_files, limit, 2)
    with pytest.raises(UsageError, match=r"\b2 (session files|turns|blocks)"):
        read_workload(tmp_path)


def test_a_subagent_that_starts_after_the_last_turn_is_still_played(tmp_path):
    session = {"requests": [*SESSION["requests"][:2], SUBAGENT]}
    loop = Loop(read(tmp_path, json.dumps(session)).sessions(), live=1, seed=0, ramp=0)
    (turn,), prompts = loop.start(), set()
    for _ in range(6):
        turn, *subagents = loop.after(turn)
        prompts |= {request.prompt for request in subagents}
    assert prompts == {130}


def test_turns_that_cannot_be_played_are_counted(tmp_path, caplog):
    read(tmp_path, json.dumps({"requests": [request(0, 0, []), request(1, 70, [1]), SUBAGENT]}))
    assert "under two turns: 2" in caplog.text
