"""Each simulated load test runs from its command line to its table, on a load that is tiny."""

import json
import sys
from dataclasses import replace
from importlib import import_module

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.traffic import Window
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Request
from loadtests import autoscaling, plans, sessions
from loadtests.goodput import ablations, kinds, overload, rows, table, tune

CODE = "Azure code 3/80"


@pytest.fixture
def run(monkeypatch, capsys):
    def call(line):
        monkeypatch.setattr(sys, "argv", line.split())
        import_module(f"loadtests.{line.split()[0]}").main()
        return capsys.readouterr().out

    return call


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """Stand-ins for the public traces, and runs of 20 requests that are never made longer."""
    for name in (rows.CONV, rows.CODE, rows.ARXIV):
        (tmp_path / name).write_text("input,output\n8000,8\n4000,9\n")
    whole = rows.Row.trial
    monkeypatch.setattr(
        rows.Row,
        "trial",
        lambda row, seed: replace(whole(replace(row, count=20), seed), lengths=(1,)),
    )
    monkeypatch.setattr(overload, "LOADS", (1, 2))
    # A surge lasts for minutes whatever its rate, so the rate has to be low.
    monkeypatch.setattr(overload, "goodput", lambda *_: 0.4)
    return f"--traces {tmp_path}"


def cells(said, name):
    line = next(line for line in said.splitlines() if line.startswith(f"| {name}"))
    return [cell.strip(" *") for cell in line.split("|")[2:-1]]


def test_every_row_of_the_goodput_suite_has_every_baseline_tuned(tmp_path):
    assert {name: set(found) for name, found in tune.load().items()} == {
        row.name: set(tune.PINNING + tune.SPLITTING * row.connector) for row in rows.rows(tmp_path)
    }


@pytest.mark.parametrize("name", table.NAMES)
def test_a_table_of_the_goodput_suite(run, traces, tmp_path, monkeypatch, name):
    row = replace(next(row for row in rows.rows(tmp_path) if row.name == CODE), count=20, near=3)
    # Each of these tables is of some rows only.
    labels = {"limits": "mixed classes, no connector", "hard": "a slow link"}
    label = labels.get(name, "mixed classes")
    row = replace(row, name=label, connector=name != "limits")
    monkeypatch.setattr(table, "hard_rows" if name == "hard" else "rows", lambda _: [row])
    monkeypatch.setattr(kinds, "goodput", lambda *_: 0.4)
    said = run(f"goodput.table {name} {traces} --seeds 7 --out {tmp_path}")
    if name == "plot":
        assert (tmp_path / "overload.png").read_bytes().startswith(b"\x89PNG")
    else:
        first = {"harm": "TPOT 10 ms", "rules": "without slack gate"}.get(name, label)
        last = [cell for cell in cells(said, first) if cell][-1]
        assert any(character.isdigit() for character in last)


@pytest.mark.parametrize("rule", ablations.WITHOUT)
def test_each_rule_that_is_taken_out_is_still_there(rule):
    with ablations.WITHOUT[rule]():
        run = Simulator([A100] * 2, Deployment("taichi")).run([Request(3000, 5)] * 4)
    assert [outcome.error for outcome in run.outcomes] == [None] * 4


def test_tuning_fills_in_what_is_not_stored(run, traces, tmp_path, monkeypatch):
    stored = tune.load()
    del stored[CODE]["split-shortest-first"]
    monkeypatch.setattr(tune, "STORE", tmp_path / "baselines.json")
    tune.save(stored)
    run(f"goodput.tune {traces} --only code")
    found = tune.load()
    assert found[CODE].pop("split-shortest-first")["goodput"] > 0 and found == stored


@pytest.mark.parametrize(
    ("scenario", "column"),
    [("replicas", "8 replicas"), ("canary", "the tenth, taichi"), ("tenants", "flood")],
)
def test_sharing(run, traces, monkeypatch, scenario, column):
    monkeypatch.setattr("loadtests.sharing.ROWS", (CODE,))
    heading, figures = run(f"sharing {scenario} {traces}").splitlines()
    assert column in heading and figures.startswith(CODE)


def test_sessions(run, monkeypatch):
    cell = sessions.Cell(1, offload=1, replicas=2, flood=1, size=1 / 40)
    monkeypatch.setattr(sessions, "CELLS", {"small": cell})
    monkeypatch.setattr(sessions, "WINDOW", Window(2, 0))
    recorded = sessions.coding_agents()[:4]
    monkeypatch.setattr(sessions, "_recorded", lambda trace: recorded)
    line = "sessions --seconds 15 --seed 1 --seed 2"
    results = json.loads(run(f"{line} --json"))["results"]
    assert [result["name"] for result in results] == [*sessions.BASELINES, "taichi"]
    assert all(result["turns_per_s"] and result["batch_share"] for result in results)
    assert "turns/s" in run(f"{line} --policy sticky")


@pytest.mark.parametrize("flags", ["--workload code --rate 1", "--workload agents --sessions 2"])
def test_plans(run, monkeypatch, flags):
    for name, value in {
        "gateway.lab.planning.at_a_rate._MOST": 20,
        "gateway.lab.planning.at_a_rate._LONGER": 2,
        "gateway.lab.planning.of_sessions._MOST_ROUNDS": 1,
        "gateway.lab.planning.of_sessions._WARM_UP": 1,
        "gateway.lab.planning.of_sessions._SHORTEST": 10,
        "gateway.lab.planning.sizing._PRECISION": 0.3,
        "loadtests.plans.REQUESTS": 40,
        "loadtests.plans.WINDOW": Window(5, 20),
    }.items():
        monkeypatch.setattr(name, value)
    monkeypatch.setattr(plans, "ROWS", {"small": f"{flags} --ttft-slo 9s --tpot-slo 1s"})
    _, backends, _, _, longer, fewer = cells(run("plans"), "small")
    assert (backends, fewer) == ("1", "none") and longer.startswith("100.0%")


def test_autoscaling(run, monkeypatch):
    case = autoscaling.Case("code", synthetic.code(), 1, first_size=1, seconds=90)
    monkeypatch.setattr(autoscaling, "cases", lambda: [case])
    assert cells(run("autoscaling"), "code")[-1] == "1"


def test_the_engine_model_fits_a_run_that_its_own_kernels_made(run, tmp_path, monkeypatch):
    monkeypatch.setattr("loadtests.engine_model.FITTED_ON", 3)
    (folder := tmp_path / "rtx4090-llama-3.1-8b").mkdir()
    engine = {"tensor_parallel_size": 1, "max_num_seqs": 64, "max_num_batched_tokens": 2048}
    (folder / "meta.json").write_text(json.dumps({"engine_kwargs": engine}))
    sizes = (1, 16, 256, 2048)
    steps = [(c, 0, n, 512) for c in (0, 256, 1024) for n in (8, 16, 32)]
    for name, lines in {
        "dense": [
            "layer,tokens,time_us",
            *(f"mlp,{n},{(400**2 + 9 * n * n) ** 0.5}" for n in sizes),
        ],
        "per_sequence": ["sequences,time_us", *(f"{n},{500 + 10 * n}" for n in sizes)],
        "attention": [
            "chunk,before,decodes,context,time_us",
            *(f"{c},{b},{n},{kv},{9 + c * c / 2e4 + n * kv / 300}" for c, b, n, kv in steps),
        ],
    }.items():
        (folder / f"{name}.csv").write_text("\n".join(lines))
    # A prompt's step takes 32 x 1.55 ms and a decode's 32 x 0.4 ms, with 4 ms of overhead on each.
    times = [
        {"queued_ts": n, "first_token_ts": n + 0.056, "last_token_ts": n + 0.207} for n in range(6)
    ]
    records = [json.dumps({"input_toks": 500, "output_toks": 10} | each) for each in times]
    (folder / "requests.jsonl").write_text("\n".join(records))
    ttft, tpot, _ = cells(run(f"engine_model --measurements {tmp_path}"), folder.name)
    assert abs(float(ttft[:-1])) < 5 and abs(float(tpot[:-1])) < 5
