"""The load tests that read a request log, at their smallest."""

import asyncio
import json
import re

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.workloads.synthetic import BUILT_IN
from loadtests import guarded
from loadtests.report import emulated, simulated, size
from loadtests.report.simulated_logs import simulated_log, write_log
from tests.support.logs import logged


def test_a_simulated_row_has_its_four_shares(monkeypatch, capsys):
    small = ("code", 1, 110, [A100], simulated.USUAL)
    monkeypatch.setattr(simulated, "ROWS", {simulated.NO_SLO: small})
    simulated.main([])
    assert re.search(rf"{simulated.NO_SLO}( +[\d.]+%){{4}}", capsys.readouterr().out)


def test_the_logs_of_two_runs_are_compared(tmp_path, capsys):
    """Logs that are there already stand in for its ten processes."""
    requests = BUILT_IN["code"]().sample(1, 110, 0)
    for policy in emulated.POLICIES:
        records = simulated_log(requests, [A100], Deployment(policy))
        write_log(tmp_path / f"{policy}.jsonl", records)
    assert emulated.main(["--logs", str(tmp_path), "--requests", "110"])
    assert re.search(r"estimate is [+-]\d\.\d points off", capsys.readouterr().out)


def test_size_reads_every_line_that_it_has_written(monkeypatch, capsys):
    monkeypatch.setattr(size, "REQUESTS", 10)
    size.main(["--lines", "75"])
    figures, replays = capsys.readouterr().out.splitlines()
    assert figures.startswith("75 requests in") and json.loads(replays)


@pytest.mark.virtual_time
async def test_guarded_makes_its_calls_beside_batch_work(stack, monkeypatch, tmp_path):
    monkeypatch.setattr(guarded, "monotonic", asyncio.get_running_loop().time)
    monkeypatch.setattr(guarded, "BATCH_CHATS", 1)
    await stack.fleet(1, "taichi", {"profile": A100}, request_log=(log := tmp_path / "log"))
    assert len(await guarded.play(stack.url, seconds=11)) == 2
    classes = [line["slo_class"] for line in await logged(log, 6)]
    assert "batch" in classes and "chat" in classes
