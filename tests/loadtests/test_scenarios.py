"""Every live scenario, with a few requests on small and quick fleets."""

import json
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads.base import Adjusted, Request
from loadtests.live import __main__ as command
from loadtests.live import measures, mocker, soak
from loadtests.live.fleets import Emulators, Fleet
from loadtests.live.scenarios import SCENARIOS
from loadtests.timed.fleet import Timed

ENGINE = f"{shlex.quote(sys.executable)} -m gateway emulate --speed 50 --port {{port}}"
SMALL = ["--requests", "4", "--loads", "50", "--seconds", "0.05"]
BY_THE_CLOCK = ("sessions", "timed-sessions", "soak", "real-soak")
# These need their flags, or processes to kill.
OWN_EMULATORS = {
    "sessions": {"count": 1, "speed": 50},
    "soak": {"count": 2, "speed": 50},
    "pause-recompute": {"speed": 3},
    "long-prompts": {},
}


class Shared(Fleet):
    """Emulators in the test's own process, which cost nothing to start."""

    chunk_size, kind = 2048, "emulated"

    def __init__(self, urls, own):
        self.urls, self.profiles, self.dilation = urls, own.profiles, own.dilation

    def start(self, run):
        return self.urls


def shortened(request):
    prompt = request.prompt if request.segments else min(request.prompt, 300)
    return replace(request, prompt=prompt, output=min(request.output, 12), at=0)


def real_run(folder, profile):
    """Its mean TTFT is 0.25 s over the first four requests, and its TPOT 20 ms."""
    sizes = {"input_toks": 100, "output_toks": 6, "queued_ts": 50}
    firsts = [50 + n / 10 for n in range(1, 9)]
    rows = [sizes | {"first_token_ts": at, "last_token_ts": at + 0.1} for at in firsts]
    (folder / profile).mkdir(exist_ok=True)
    (folder / profile / "requests.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder)


@pytest.fixture
def play(monkeypatch, stand_in, tokenizer, emulators, tmp_path):
    urls = [emulator.url for emulator in emulators]
    trace = tmp_path / "trace.csv"
    trace.write_text("time,input,output\n" + "".join(f"{n},300,5\n" for n in range(9)))
    monkeypatch.setenv("STAND_IN_BACKEND", urls[0])
    monkeypatch.setattr(mocker, "has_only_loopback", lambda: True)
    monkeypatch.setattr(measures, "LONE", [Request(100, 2)])
    for name, seconds in {"CALM": 0, "FAULT": 0.1, "REST": 0}.items():
        monkeypatch.setattr(soak, name, seconds)

    def run(name, *flags):
        scenario, fleet = SCENARIOS[name], SCENARIOS[name].fleet
        if name.startswith("replay"):
            flags += "--measurements", real_run(tmp_path, fleet.profile.name)
        if name in OWN_EMULATORS:
            fleet = replace(fleet, **OWN_EMULATORS[name])
        elif isinstance(fleet, Emulators | Timed):
            fleet = Shared(urls, fleet)
        if isinstance(traffic := scenario.traffic, OpenLoop):
            traffic = replace(traffic, workload=Adjusted(traffic.workload, shortened))
        monkeypatch.setitem(SCENARIOS, name, replace(scenario, fleet=fleet, traffic=traffic))
        given = ["--router", stand_in, "--dynamo", stand_in, "--tokenizer", tokenizer]
        given += ["--engine", ENGINE, "--backend", urls[0]]
        given += ["--trace", str(trace)] * name.endswith("trace")
        return command.main([name, *given, *flags])

    return run


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in BY_THE_CLOCK])
def test_every_front_end_gets_whole_answers_and_its_figures_are_shown(play, capsys, name):
    seeds = SCENARIOS[name].seeds[: 2 if "simulated" in name else 1]
    results = play(name, *SMALL, "--seeds", *map(str, seeds))
    shown = capsys.readouterr().out
    assert [result["name"] for result in results] == [*SCENARIOS[name].fronts] * len(seeds)
    for result in results:
        if "requests" in result:
            assert (result["requests"], result["errors"]) == (4, {})
            assert re.search(r"in both SLOs +\d", shown)
        else:
            assert result["figures"]["whole answers"] == 4
        assert all(f"\n{label}  " in shown for label in result["figures"])
        assert result["kind"] in shown
    assert ("queue grows" in shown) == (len(seeds) > 1)


def test_sessions_take_turns_and_the_gateways_log_is_simulated(play):
    for seconds in ("0.5", "5", "30"):
        ours, theirs = play("sessions", "--loads", "4", "--warm-up", "0", "--seconds", seconds)
        if ours["turns"] and theirs["turns"]:
            break
    assert ours["turns"] and theirs["turns"] and not (ours["errors"] or theirs["errors"])
    assert ours["contexts_over_kv"] > 0 and ours["figures"]["the same, simulated"] > 0
    assert theirs["figures"]["programs"] == 1


@pytest.mark.parametrize("name", ["soak", "real-soak"])
def test_answers_stay_right_through_a_soaks_faults(play, name):
    (result,) = play(name, "--requests", "4", "--loads", "20", "--seconds", "0.3")
    assert result["figures"]["faults"] and result["figures"]["whole answers"]


def test_a_replay_is_compared_with_the_real_run(play):
    figures = play("replay-4090", *SMALL)[0]["figures"]
    assert figures["mean TTFT on the GPU, ms"] == pytest.approx(250)
    assert figures["mean TPOT on the GPU, ms"] == pytest.approx(20)
    error = 100 * (figures["mean TTFT, ms"] / 250 - 1)
    assert figures["mean TTFT's error, %"] == pytest.approx(error, abs=0.1)


def test_a_void_run_says_so_and_is_run_again_where_a_kept_one_is_not(
    play, monkeypatch, capsys, tmp_path
):
    reviews = [({}, "it lagged"), ({}, None)]
    monkeypatch.setattr(Shared, "review", lambda *_: reviews.pop(0))
    arguments = ["replay-4090", *SMALL, "--results", str(tmp_path / "results.jsonl")]
    assert play(*arguments)[0]["void"]
    assert "The run of direct is VOID: it lagged." in capsys.readouterr().out
    arguments += ["--measurements", str(tmp_path)]
    whole = command.main(arguments)
    assert command.main(arguments) == whole and "VOID" not in capsys.readouterr().out
    with pytest.raises(IndexError):
        command.main([*arguments, "--requests", "3"])


def test_a_scenario_says_which_flag_it_lacks(capsys):
    with pytest.raises(SystemExit):
        command.main(["trace"])
    assert "needs --trace" in capsys.readouterr().err


def test_the_manual_names_every_scenario_and_no_other():
    manual = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    commands = re.findall(r"loadtests\.live((?: [a-z\d][\w-]*)+)", manual)
    assert {name for names in commands for name in names.split()} == SCENARIOS.keys()
