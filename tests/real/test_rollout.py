"""A rollout between two sets of weights, under live streams, sessions and stored chains."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import pytest

from tests.support import answers
from tests.support.collector import wait_for

NEW = os.environ.get("TAICHI_TEST_NEW_MODEL")
pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not NEW, reason="TAICHI_TEST_NEW_MODEL is not set"),
]

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
GREEDY = {"model": "prod", "temperature": 0, "ignore_eos": True}
STORY = GREEDY | {"messages": [{"role": "user", "content": "Tell a long story."}]}
STORY |= {"max_tokens": 40, "stream": True}


def text_of(answer):
    if "output" in answer:
        return answer["output"][0]["content"][0]["text"]
    return answer["choices"][0]["message"]["content"]


class Session:
    def __init__(self, fleet, kind, name):
        self._fleet, self._kind, self._name = fleet, kind, name
        # Each turn's path, body and answer.
        self.turns, self._messages = [], []

    @property
    def models(self):
        return {answer["model"] for *_, answer in self.turns}

    def turn(self, url):
        said = f"Name a word for {self._name}, number {len(self.turns)}."
        messages = [*self._messages, {"role": "user", "content": said}]
        path, body = CHAT, GREEDY | {"messages": messages, "max_tokens": 4}
        if self._kind == "chain":
            path, body = RESPONSES, GREEDY | {"input": said, "max_output_tokens": 4}
            body["previous_response_id"] = self.turns[-1][2]["id"] if self.turns else None
        headers = {"x-session-id": self._name} if self._kind == "named" else {}
        answer = self._fleet.http.post(url + path, json=body, headers=headers)
        assert answer.is_success, answer.text
        self.turns.append((path, body, answer.json()))
        self._messages = [*messages, {"role": "assistant", "content": text_of(answer.json())}]


def test_from_nothing_to_a_tenth_to_all_and_back(fleet, processes, start_redis, tmp_path):
    old, new = fleet.model, fleet.http.get(f"{NEW}/v1/models").json()["data"][0]["id"]
    servers, config = {old: fleet.urls[0], new: NEW}, tmp_path / "gateway.yaml"
    settings = {"version": 1, "backends": [*servers.values()], "redis": start_redis()[0]}
    settings |= {"admin_key": "admin", "tokenizer": "none", "timeouts": {"probe": "30s"}}
    settings["classes"] = {"chat": {"ttft": "5m", "tpot": "10s"}}

    def write(share):
        config.write_text(
            json.dumps(settings | {"splits": {"prod": {old: 100 - share, new: share}}})
        )

    def shown(url):
        state = fleet.http.get(f"{url}/admin/dashboard", headers=fleet.admin).json()
        return round(100 * state["splits"][1]["share"])

    write(0)
    urls = [processes.start("serve", "--config", str(config)) for _ in range(2)]
    for url in urls:
        processes.wait_until_up(url, path="/ready")
        fleet.wait_until_probed(url)
    sessions, streams = [], []
    with ThreadPoolExecutor(8) as threads:
        for step, share in enumerate([0, 10, 100, 0]):
            with ExitStack() as running:
                # Each replica has a stream in mid-answer when its weights change.
                replies = [fleet.http.stream("POST", url + CHAT, json=STORY) for url in urls]
                lines = [running.enter_context(reply).iter_lines() for reply in replies]
                begun = [[next(each) for _ in range(4)] for each in lines]
                write(share)
                for url in urls:
                    processes.children[url].send_signal(signal.SIGHUP)
                wait_for(lambda share=share: all(shown(url) == share for url in urls))
                fresh = [Session(fleet, k, f"{k} {step}") for k in ("named", "unnamed", "chain")]
                sessions += fresh
                list(threads.map(Session.turn, sessions, [urls[step % 2]] * len(sessions)))
                streams += ["\n".join([*a, *b]) for a, b in zip(begun, lines, strict=True)]
            for number in count() if share == 10 else ():
                (another := Session(fleet, "named", f"one more {number}")).turn(urls[number % 2])
                if another.models == {new}:
                    sessions.append(another)
                    break
                assert number < 100
            if share != 10:
                assert all(s.models == {new if share else old} for s in fresh)

        def is_as_direct(turn):
            path, body, answer = turn
            body = body | {"model": answer["model"]}
            direct = fleet.http.post(servers[answer["model"]] + path, json=body).json()
            return text_of(direct) == text_of(answer)

        turns = [turn for session in sessions for turn in session.turns]
        assert all(threads.map(is_as_direct, turns))
    assert all(len(session.models) == 1 for session in sessions)
    right = {
        model: answers.from_response(
            fleet.http.post(url + CHAT, json=STORY | {"model": model})
        ).text
        for model, url in servers.items()
    }
    began_on = [answers.events(stream)[0]["model"] for stream in streams]
    assert [answers.from_stream(stream).text for stream in streams] == [right[m] for m in began_on]
    assert right[old] != right[new] and set(began_on) == {old, new}
    print(f"{len(streams)} streams, and {len(turns)} turns of {len(sessions)} sessions")
