"""The sweep on timed vLLM, with made-up results in place of its runs."""

import pytest

from gateway.lab.outcomes import Outcome, summarise
from gateway.lab.workloads.base import Request
from loadtests.live import sweep
from loadtests.live.results import keep
from loadtests.live.runner import which


@pytest.fixture
def swept(monkeypatch, tmp_path):
    """Runs a sweep on front ends that last up to 5 requests a second, and gives the new runs."""
    played = []

    def play(scenario, flags, lasting):
        (front,), (load,), (seed,) = scenario.fronts, scenario.loads, scenario.seeds
        played.append((front, load))
        if front == "queue-3p1d":
            raise OSError("it broke")
        result = summarise([Outcome(Request(1, 1), ttft=1)]) | {"name": front, "seed": seed}
        result |= {"lasting": {"attainment": 0.85 if load > 5 else 0.95, "queue_grows": False}}
        result |= {"figures": {}, "void": None}
        return [keep(flags, which(scenario, front, load, seed), result)]

    def run(*flags):
        played.clear()
        files = ["--results", str(tmp_path / "results"), "--code-trace", "a", "--sessions", "b"]
        return sweep.main([*files, *flags]), played

    monkeypatch.setattr(sweep, "play", play)
    return run


@pytest.mark.parametrize("rates", [(4.5, 5.04), (6, 5.36, 4.78)])
def test_it_finds_a_rate_that_passes_and_one_that_does_not_and_keeps_them(swept, rates):
    flags = "--parts", "goodput:7", "--rate", f"taichi={rates[0]}"
    assert swept(*flags) == (0, [("taichi", rate) for rate in rates])
    assert swept(*flags) == (0, [])
    assert swept(*flags, "--report") == (0, [("taichi-simulated", rate) for rate in rates])


def test_a_part_that_fails_does_not_stop_the_next(swept):
    problem, played = swept("--parts", "rivals:7", "pause:7")
    assert "rivals:7" in problem and [front for front, _ in played] == ["queue-3p1d", "taichi"]


def test_no_run_begins_once_the_time_is_up(swept):
    problem, played = swept("--parts", "pause:7", "--minutes", "0")
    assert "timed-pause" in problem and not played
