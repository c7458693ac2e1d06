"""The parts of timed vLLM that need no vLLM. `tests/timed` has the rest."""

import json
from dataclasses import replace
from math import inf

import pytest
from tokenizers import Tokenizer

from gateway.errors import UsageError
from gateway.lab.bench.prompts import Prompts
from gateway.lab.hardware.profile import A100
from gateway.lab.hardware.store import load_profile
from gateway.lab.traffic import ClosedLoop, OpenLoop, Window
from gateway.lab.workloads.base import Recorded, Request, Session
from gateway.scheduling.types import Slo
from loadtests.live.dilation import dilated, undilated
from loadtests.live.traffic import MIXED
from loadtests.timed.fleet import Timed
from loadtests.timed.lag import read_lag
from loadtests.timed.model import write_model
from loadtests.timed.step_times import MeasuredProfile, MeasuredTimes, ProfileTimes, Table


def test_a_table_interpolates_on_a_ragged_grid():
    table = Table({(0, 0): 0, (0, 10): 10, (4, 0): 100, (4, 5): 110, (4, 20): 140})
    assert [table(0, 5), table(4, 5), table(2, 5), table(0, 30)] == [5, 110, 57.5, 30]


@pytest.mark.parametrize(("gpus", "between_gpus_us"), [(1, 0), (2, 6000 + 500 * 33)])
def test_a_measured_step_sums_its_kernels_over_the_layers(tmp_path, gpus, between_gpus_us):
    dense = "embedding,1,1 embedding,65,65 layernorm,1,2 layernorm,65,2 mlp,1,10 mlp,65,650"
    tables = {"dense": dense, "per_sequence": "head,1,100 head,3,300"}
    tables["attention"] = "0,0,1,64,5 32,0,0,0,7 32,0,1,64,9 32,0,1,48,999"
    for name, rows in tables.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["titles", *rows.split()]))
    times = MeasuredTimes(replace(A100, gpus=gpus, all_reduce_ms=0.5), tmp_path, layers=4)
    kernels = 33 + 2 * 8 + 330 * 4 + 200 + 9 * 4
    assert times.seconds([(32, 0)], [48], 0) == pytest.approx((kernels + between_gpus_us) / 1e6)
    simulated = MeasuredProfile.of(replace(A100, gpus=gpus, all_reduce_ms=0.5), tmp_path, 4)
    assert simulated.step_seconds(33, 2, 32 * 16, 48) == times.seconds([(32, 0)], [48], 0)
    assert simulated.step_seconds(2, 2, 0, 128) == times.seconds([], [64, 64], 0)


def test_a_profiles_step_counts_drafts_and_earlier_chunks():
    seconds = ProfileTimes(A100).seconds([(100, 1000)], [30, 40], drafts=6)
    assert seconds == A100.step_seconds(108, 3, 100 * 1050, 70)


def test_missing_measurements_are_named(tmp_path):
    with pytest.raises(UsageError, match=r"rtx4090-llama-3\.1-8b has no dense\.csv"):
        Timed(1, load_profile("rtx4090"), measurements=tmp_path).start_on(None)


def test_the_tokenizer_counts_as_bench_expects_and_loses_no_text(tmp_path):
    tokenizer = Tokenizer.from_file(str(write_model(tmp_path, 100) / "tokenizer.json")).compile()
    prompt = Prompts("salt", 0, chat=False).fields(0, Request(500, 1))["prompt"]
    assert len(tokenizer.encode(prompt).ids) == 500
    text = 'The\t{"날씨": "☔"}\x00\xad\n'
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize(("lag", "is_void"), [(0.1, False), (0.3, True)])
def test_a_run_is_void_if_one_server_lagged_during_it(tmp_path, lag, is_void):
    step = {"launched": 5, "start": 5, "end": 15 - lag, "seen": 15, "lag": lag}
    logs = {"busy": [step | {"launched": 1, "lag": 9}, step], "well": [step | {"lag": 0}] * 9}
    for name, records in (logs | {"idle": []}).items():
        (tmp_path / name).mkdir()
        lines = "".join(f"{json.dumps(record)}\n" for record in records)
        (tmp_path / name / "steps.jsonl").write_text(lines + '{"launch')
    found = read_lag(tmp_path.iterdir(), since=2)
    assert (found.share, found.late_p99) == pytest.approx((lag / 10, lag))
    assert bool(found.void) == is_void


def test_dilation_stretches_arrivals_and_slos_and_its_report_is_in_the_fleets_time():
    plain = OpenLoop(MIXED, 20)
    pairs = zip(*(t.script(5, 0).requests for t in (plain, dilated(plain, 3))), strict=True)
    for a, b in pairs:
        assert (b.at, b.slo.ttft, b.slo.tpot) == (3 * a.at, 3 * a.slo.ttft, 3 * a.slo.tpot)
    report = {"rate": 5, "seconds": 8, "turns_per_s": 1, "ttft_s": {"p50": 4, "p99": None}}
    expected = {"rate": 5, "seconds": 4, "turns_per_s": 2, "ttft_s": {"p50": 2, "p99": None}}
    assert undilated(report, 2) == expected


def test_dilation_stretches_sessions_but_not_the_gateways_own_slos():
    turn = Request(10, 1, at=2, slo=Slo("agent", 1, ttft_per_1k=0.5))
    loop = dilated(ClosedLoop([Session((turn,))], Window(1, 10)), 2)
    (slower,) = loop.sessions[0].turns
    assert (loop.window.end, slower.at, slower.slo.ttft_per_1k, slower.slo.tpot) == (22, 4, 1, inf)
    with pytest.raises(UsageError, match="cannot be dilated"):
        dilated(OpenLoop(Recorded("plain", [Request(10, 1)], False), 1), 2).script(1, 0)
