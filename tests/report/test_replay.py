"""The replay of the busiest stretch, on logs of simulated runs whose fleets are known."""

from dataclasses import replace
from functools import cache
from random import Random
from statistics import fmean

import msgspec
import numpy
import pytest
from msgspec.structs import replace as changed

from gateway.lab.hardware.least_squares import least_squares
from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.hardware.store import dump_profile
from gateway.lab.log_report import fleets, replay, script
from gateway.lab.log_report.fleets import Given, by_fleet, hardware_of
from gateway.lab.log_report.lines import FullLine
from gateway.lab.log_report.minutes import Minutes, Stretch
from gateway.lab.log_report.script import JUDGED, make_script
from gateway.lab.log_report.speed import Speed, fit_speed
from gateway.lab.log_report.text import describe
from gateway.lab.outcomes import attainment
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import mix
from gateway.lab.workloads.synthetic import independent, lognormal, slo
from loadtests.report.simulated_logs import EPOCH, simulated_log, write_log

# Unlike the fit's first guess in its proportions too.
GPU = replace(A100, weights_ms=24, overhead_ms=6, token_ms=0.1, decode_attention_ms=2e-4)
OUTPUTS = lognormal(30, 0.5, 8, 90)
SHORT = independent("short", lognormal(300, 0.5, 50, 900), OUTPUTS, slo("chat", 0.6, 80))
LONG = independent("long", lognormal(5000, 0.3, 2000, 9000), OUTPUTS, slo("long", 8, 80))
REQUESTS = mix("both", [(0.75, SHORT), (0.25, LONG)]).sample(6.0, 240, 1)
TAICHI, PLAIN = Deployment("taichi", connector=False), Deployment("aggregated", connector=False)
WHOLE = Stretch(EPOCH - 1, EPOCH - 1, EPOCH + 1e4, EPOCH + 1e4, EPOCH + 20)
LATER_FIELDS = "policy streamed guarded resumable can_hand_off has_tools fleet".split()


@cache
def records():
    return simulated_log(REQUESTS, [GPU] * 2, TAICHI)


@cache
def plain_attainment(backends):
    """So short a run moves by four points with its steps' jitter alone."""
    runs = [Simulator([GPU] * backends, PLAIN, seed, stretches=True) for seed in range(4)]
    return fmean([attainment(run.run(REQUESTS).outcomes) for run in runs])


def as_lines(records):
    return msgspec.convert(msgspec.to_builtins(records), list[FullLine])


def replayed(records):
    return replay.replay(as_lines(records), WHOLE, Given(), lambda *_: None)


def test_the_log_alone_gives_plain_routings_attainment_and_its_fleet(report, tmp_path):
    write_log(tmp_path / "one", records()[::2])
    write_log(tmp_path / "other", records()[1::2])
    whole = report("other one --json")
    (result,) = whole["replays"]
    assert result["trusted"] and result["source"] == "simulated" and not result["assumed"]
    assert result["plain_attainment"] == pytest.approx(plain_attainment(2), abs=0.05)
    assert result["plain_attainment"] < result["logged_attainment"] - 0.1
    as_well = result["plain_needs"][0]
    assert as_well["attainment"] == pytest.approx(result["logged_attainment"] - 0.01, abs=0.02)
    for goal, more in map(dict.values, result["plain_needs"]):
        assert plain_attainment(1 + more) - 0.02 < goal < plain_attainment(2 + more) + 0.02
    text = describe(whole)
    assert f"Simulated: plain routing would have needed {as_well['more_backends']} more" in text


def test_an_old_log_is_replayed_with_what_is_assumed_said():
    result = replayed([changed(r, **dict.fromkeys(LATER_FIELDS)) for r in records()])
    assert result["trusted"] and result["backends"] == 2 and len(result["assumed"]) == 4
    assert result["plain_attainment"] == pytest.approx(plain_attainment(2), abs=0.05)


def test_a_wrong_profile_is_not_trusted_and_counts_no_backends(report, tmp_path):
    write_log(tmp_path / "log", records())
    (tmp_path / "quick.yaml").write_text(dump_profile(GPU.slowed(0.5)))
    text = report("log --profile quick.yaml --plot plot.png")
    assert "CANNOT BE TRUSTED" in text and "times as long" in text and "needed" not in text
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_misses_that_the_replay_does_not_have_are_a_doubt():
    result = replayed(
        [changed(r, outcome="missed") for r in records()[::5]]
        + [r for index, r in enumerate(records()) if index % 5]
    )
    assert not result["trusted"] and not result["plain_needs"]
    assert "but its replay has" in result["doubts"][0]


def test_a_fit_that_the_halves_of_the_stretch_do_not_bear_out_is_a_doubt(monkeypatch):
    def quick_at_first(lines, start, end, chunk):
        return Speed([GPU.slowed(0.4 if end < WHOLE.last else 1)], 0.01)

    monkeypatch.setattr(fleets, "fit_speed", quick_at_first)
    (doubt,) = replayed(records())["doubts"]
    assert "each half" in doubt


def with_fleet(record, **changes):
    fleet = next(r.fleet for r in records() if r.fleet)
    return changed(record, fleet=changed(fleet, **changes))


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        (lambda n, r: with_fleet(r, requests=40), "name every replica's log"),
        (lambda n, r: with_fleet(r, requests=0, backends=2 + n // 120), "from 2 to 3 backends"),
        (lambda n, r: changed(r, policy="aggregated") if n > 150 else r, "the policy changed"),
        (lambda n, r: changed(r, policy="\x1b"), "does not have the policy"),
        (lambda n, r: changed(r, duration_ms=r.duration_ms * (1 + n % 5)), "off a typical time"),
    ],
)
def test_a_stretch_that_one_fleet_and_its_logs_cannot_explain_is_doubted(change, doubt):
    lines = as_lines([change(*each) for each in enumerate(records())])
    assert doubt in hardware_of(lines, WHOLE, Given()).doubts[0]


@pytest.mark.parametrize(
    ("slowness", "in_one_piece"),
    [((1, 1), False), ((40, 40), False), ((1, 2), False), ((1, 1), True)],
)
def test_the_fit_finds_each_backends_speed(slowness, in_one_piece):
    fleet = [GPU.slowed(factor) for factor in slowness]
    kind = {"streamed": False, "tool_call_tokens": 1} if in_one_piece else {}
    requests = [replace(r, at=1.5 * slowness[0] * r.at, **kind) for r in REQUESTS]
    speed = fit_speed(as_lines(simulated_log(requests, fleet, PLAIN)), EPOCH, EPOCH + 1e5, 2048)
    for step in (2, 2, 0, 3000), (2048, 3, 5e6, 3000):
        fitted, true = (
            [Profile.step_seconds(p, *step) for p in f] for f in (speed.profiles, fleet)
        )
        assert fitted == pytest.approx(true, rel=0.07)


def test_a_dropped_term_stays_dropped():
    for seed in range(20):
        random = numpy.random.default_rng(seed)
        x, y = random.random((30, 6)), 1e6 * random.normal(size=30)
        weights = least_squares(x, y)
        assert weights.min() == 0 and abs(x.T @ (x @ weights - y) * weights).max() < 10


def copies(times, **fields):
    (line,) = as_lines([changed(records()[0], session=None, fleet=None, **fields)])
    return [changed(line, timestamp=EPOCH + at) for at in times]


def test_the_busiest_stretch_may_span_midnight_and_is_not_the_batch_work():
    minutes, midnight = Minutes(), 43_200
    minutes.add(copies(range(0, 90_000, 100)) + copies(range(midnight - 240, midnight + 360, 2)))
    minutes.add(copies(range(600), slo_class="batch", ttft_slo_ms=None, tpot_slo_ms=None))
    stretch = minutes.busiest(10_000)
    assert (stretch.start - EPOCH, stretch.end - EPOCH) == (midnight - 240, midnight + 360)
    short = minutes.busiest(100)
    assert stretch.start - 240 < short.first < short.start < short.end < short.first + 250


def test_fleets_are_told_apart_by_their_backends():
    base, adapter = (
        copies([1], model="base", legs=["a", "b"]),
        copies([2], model="lora", legs=["b"]),
    )
    other, refused = copies([3], model="v2", legs=["c"]), copies([4], model="v2", legs=[])
    unserved = [changed(refused[0], input_tokens=0)]
    assert by_fleet(other + base + unserved + adapter) == [base + adapter, other + unserved]


def test_a_large_fleet_is_replayed_in_part_with_its_share_of_the_load(monkeypatch):
    lines = as_lines(records())
    part = make_script(lines, WHOLE, backends=32)
    assert (part.backends, len(part.requests), len(part.judged)) == (8, 60, 240)
    tokens = sum([request.prompt for request in part.requests])
    assert tokens == pytest.approx(sum([r.prompt for r in REQUESTS]) / 4, rel=0.03)
    monkeypatch.setattr(script, "_MOST_WORK", 100)
    short = make_script(lines, WHOLE, backends=2)
    assert 50 < len(short.requests) == len(short.judged) < 100


def test_each_line_keeps_its_slos_and_the_shed_are_load_but_faults_are_not():
    random, none = Random(0), {"input_tokens": 0, "output_tokens": 0, "outcome": "failed"}
    own = [changed(line, ttft_slo_ms=random.uniform(500, 900)) for line in copies(range(5))]
    batch = copies([5], slo_class="batch", ttft_slo_ms=None, tpot_slo_ms=None)
    lines = own + batch + copies([6], status=429, **none) + copies([7], status=502, **none)
    made = make_script(lines, replace(WHOLE, start=EPOCH + 1), backends=2)
    assert [r.slo.ttft for r in made.requests[:5]] == [x.ttft_slo_ms / 1000 for x in own]
    assert [r.at for r in made.requests if r.phase == JUDGED] == [1, 2, 3, 4, 6]
    assert [r.at for r in made.without_batch_work] == [0, 1, 2, 3, 4, 6]
    assert made.requests[6].prompt == own[0].input_tokens


def test_only_a_turn_that_waited_for_the_last_one_follows_it():
    lines = [changed(x, session="s") for x in copies([0, 5, 6], duration_ms=2000, prefix=[])]
    requests = make_script(lines, WHOLE, backends=2).requests
    assert [(r.follows, r.at) for r in requests] == [(None, 0), (0, 3), (None, 6)]
