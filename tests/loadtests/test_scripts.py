"""The load tests that are no scenario, at their smallest."""

import logging
import re
from pathlib import Path

import pytest

from loadtests import faults, growth, overhead, turns

NUMBER = r" +-?\d+\.\d+"
RATIO = rf"{NUMBER} \(.*?\)"


@pytest.fixture
def measure(monkeypatch, capsys, stand_in, tokenizer):
    sizes = {"STREAMS": 3, "TOKENS": 10, "CLIENTS": 1, "REQUESTS": 10, "IDLE_REQUESTS": 3}
    for name, size in (sizes | {"TURNS": [(110_000, 10)]}).items():
        monkeypatch.setattr(overhead, name, size)

    def run(*flags):
        overhead.main([*flags, "--router", stand_in, "--tokenizer", tokenizer, "--rounds", "1"])
        return capsys.readouterr().out

    return run


def test_overhead_compares_two_checkouts_with_the_router(measure):
    shown = measure("streams", "--earlier", str(Path(__file__).parents[2]))
    events = [f"an event of a {kind}" for kind in ("chat", "message", "response")]
    for cost in (*events, "a short request"):
        assert re.search(f"{cost}{NUMBER}{NUMBER}{RATIO}{NUMBER}{RATIO}\n", shown)


def test_overhead_gives_the_added_ttft(measure):
    assert re.search(f"vllm-router{NUMBER}, gateway{NUMBER}", measure("ttft"))


def test_overhead_prices_a_turn_on_each_api_with_a_tokenizer_and_without(measure):
    shown = measure("turns")
    for path in turns.APIS:
        assert len(re.findall(f"MB on {path}{NUMBER}{NUMBER}{RATIO}", shown)) == 2
        assert len(re.findall(rf"\non {path} +\d+ +\d+", shown)) == 2


def test_growth_gives_two_ratios_for_each_parser(capsys):
    growth.main(size=20)
    shown = capsys.readouterr().out
    assert all(re.search(f"{name}{NUMBER}{NUMBER}", shown) for name in growth.CASES)


def test_faults_counts_its_answers(capsys):
    with pytest.raises(SystemExit) as ended:
        faults.main(["--runs", "2"])
    logging.disable(logging.NOTSET)
    assert not ended.value.code and re.search(r"[1-9]\d* whole", capsys.readouterr().out)
