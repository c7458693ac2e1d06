"""The gateway's own request log, as a workload."""

import csv
import json
from dataclasses import replace
from operator import attrgetter

import pytest

from gateway.api import calls
from gateway.cli.lab_flags import sessions_from
from gateway.cli.main import build_parser
from gateway.errors import UsageError
from gateway.lab.bench.runs import Bench
from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import attainment
from gateway.lab.progress import ProgressLine
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.samples import spec_of
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.traffic import ClosedLoop, Window
from gateway.lab.workloads.coding_agents import coding_agents
from gateway.lab.workloads.files import read_workload
from loadtests.sessions import scaled
from tests.support.collector import wait_for
from tests.support.stack import chat, eventually


def line(at, session, prefix, output=100, **more):
    sizes = {"input_tokens": prefix[-1][1], "output_tokens": output, "duration_ms": 2000}
    slo = {"slo_class": "agent", "ttft_slo_ms": 3000, "tpot_slo_ms": 80}
    return (
        {"version": 1, "timestamp": 100 + at, "session": session, "prefix": prefix}
        | sizes
        | slo
        | more
    )


# In the order of their ends. Session b shares a's system prompt, and a has a sub-agent.
LINES = [
    line(0, "a", [[1, 250], [2, 500], [3, 1000]]),
    line(4, "a", [[8, 250], [9, 300]]),
    line(3, "b", [[1, 250], [2, 500], [4, 700]]),
    line(7, "a", [[1, 250], [3, 990], [5, 1500]]),
    line(8, "a", [[1, 250], [5, 1500], [6, 2000]], cached_tokens=1488, cached_is_reported=True),
    {"timestamp": 109, "slo_class": "chat", "input_tokens": 40, "output_tokens": 4},
]


def read(tmp_path, lines=LINES):
    (path := tmp_path / "log").write_text("".join(json.dumps(each) + "\n" for each in lines))
    return read_workload(path)


def test_prefixes_are_rebuilt_from_sparse_marks_beside_old_lines(tmp_path):
    first, other, subagent, second, third, old = read(tmp_path).rows
    assert other.segments[0] == (first.segments[0][0], 500)
    assert second.segments[:-1] == (*first.segments, (first.answer_segment, 100))
    # Its backend's hit stopped short of the answer before it.
    assert third.segments[:-1] == second.segments
    assert [r.added for r in (first, other, subagent, second, third)] == [1000, 200, 300, 400, 500]
    assert (old.prompt, old.segments, old.session) == (40, (), "")


def test_a_turn_waits_for_the_one_before_and_a_subagent_does_not(tmp_path):
    workload = read(tmp_path)
    timed = [(r.follows, r.at) for r in workload.as_recorded()]
    assert timed == [(None, 0), (None, 3), (None, 4), (0, 5), (3, 0), (None, 9)]
    (session,) = workload.sessions()
    ((after, subagent),) = session.subagents
    assert [turn.at for turn in session.turns] == [0, 5, 0]
    assert (after, subagent.turns[0].at, subagent.turns[0].prompt) == (1, 2, 300)


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"stream": False},
        {"tools": [{"type": "function", "function": {"name": "look"}}]},
        {"tools": [{"type": "function", "function": {"name": "look"}}], "stream": False},
        {"presence_penalty": 1},
        {"n": 2, "stream": False},
    ],
)
async def test_a_logged_request_is_replayed_under_the_limits_that_it_had(stack, tmp_path, kind):
    await stack.fleet(request_log=str(path := tmp_path / "log"))
    specs, admit = [], stack.only_fleet.admit
    stack.only_fleet.admit = lambda job, request: (specs.append(job.spec), admit(job, request))
    await stack.post(chat(max_tokens=4, ignore_eos=True, stream=True) | kind)
    await eventually(lambda: path.exists() and path.read_text().endswith("\n"))
    limits = attrgetter("observed", "can_hand_off", "keeps_first_token", "can_move", "can_slice")
    assert limits(spec_of(read_workload(path).rows[0], "")) == limits(*specs)


def test_a_line_that_gives_no_kind_is_a_streamed_chat(tmp_path):
    old = read(tmp_path).rows[-1]
    assert old.streamed and not (old.tool_call_tokens or old.has_media or old.has_schema)


def test_a_log_saved_as_csv_reads_the_same(tmp_path):
    with (path := tmp_path / "log.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, LINES[4])
        writer.writeheader()
        writer.writerows(LINES[:5])
    assert read_workload(path).rows == read(tmp_path, LINES[:5]).rows


@pytest.mark.parametrize("prefix", [[1], [[1]], [[1, -2]], [[2**70, 1]], "x", [[1, 1]] * 300])
def test_a_bad_prefix_is_named_by_its_line(tmp_path, prefix):
    with pytest.raises(UsageError, match="line 2: prefix must be"):
        read(tmp_path, [LINES[0], LINES[1] | {"prefix": prefix}])


@pytest.mark.virtual_time
async def test_simulating_a_live_runs_log_gives_about_its_attainment(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "time", calls.monotonic)
    profile, path = replace(A100.slowed(4), kv_tokens=14_000), tmp_path / "log"
    backends = [await stack.backend(profile=profile, connector=None) for _ in range(2)]
    await stack.start_gateway(
        [b.url for b in backends], request_log=str(path), timeouts={"probe_interval": "5s"}
    )
    slo = replace(coding_agents()[0].turns[0].slo, ttft=1.2, tpot=1)
    sessions = [s.changed(lambda r: replace(r, slo=slo)) for s in coding_agents()[:20]]
    bench = Bench(ClosedLoop(scaled(sessions, 1 / 40, 0.2), Window(10, 80), longest_think=10), 8)
    await bench.run([stack.url], ProgressLine())
    wait_for(lambda: path.read_text().count("\n") >= bench.results[0]["turns"])

    lines = [each for each in map(json.loads, path.read_text().split("\n")[:-1]) if each["prefix"]]
    live = sum(each["outcome"] == "met" for each in lines) / len(lines)

    def simulated(requests):
        simulator = Simulator([profile] * 2, Deployment("taichi", connector=False), stretches=True)
        return attainment(simulator.run(requests).outcomes)

    requests = read_workload(path).as_recorded()
    # It has only some 140 turns, and no two runs have the same text.
    assert simulated(requests) == pytest.approx(live, abs=0.1) and live < 1
    assert simulated([replace(r, segments=()) for r in requests]) < live - 0.3


def test_requests_outside_sessions_are_counted_when_only_sessions_are_played(tmp_path, caplog):
    arguments = build_parser().parse_args(["simulate", "--sessions", "2"])
    assert len(sessions_from(arguments, read(tmp_path))) == 1
    assert "in no session of several turns: 2 of 6" in caplog.text


def test_a_log_with_an_admins_line_keeps_its_requests_as_csv(tmp_path):
    lines = [{"version": 1, "timestamp": 99, "action": "drain"}, *LINES[:5]]
    with (path := tmp_path / "log.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*LINES[4], "action"])
        writer.writeheader()
        writer.writerows(lines)
    assert read_workload(path).rows == read(tmp_path, LINES[:5]).rows
