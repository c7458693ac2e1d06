"""What a report says of its logs, however they come."""

import gzip
import json
import os
import re
import sys
from math import ceil
from pathlib import Path
from random import Random
from threading import Thread

import pytest

from gateway.cli.main import build_parser
from gateway.cli.report import GROUPINGS
from gateway.lab import progress
from gateway.lab.log_report import files, repeats, totals
from loadtests.report.simulated_logs import EPOCH

STORED = Path(__file__).parents[1] / "state/stored"


def line(at, **fields):
    usual = {"version": 1, "timestamp": EPOCH + at, "request_id": "r", "tenant": "red"}
    usual |= {"model": "m", "slo_class": "chat", "ttft_slo_ms": 1000, "tpot_slo_ms": 100}
    usual |= {"input_tokens": 100, "output_tokens": 10, "ttft_ms": 200, "tpot_ms": 20}
    usual |= {"stall_ms": 30, "queue_ms": 0, "duration_ms": 380, "status": 200, "outcome": "met"}
    return json.dumps(usual | fields, separators=(",", ":")) + "\n"


UNSERVED = {"input_tokens": 0, "output_tokens": 0, "ttft_ms": None, "tpot_ms": None}
NO_SLO = {"ttft_slo_ms": None, "tpot_slo_ms": None}
TEXT = "".join(
    [
        line(0, guarded=True, resumable=True, cached_tokens=60, policy="taichi"),
        line(1, guarded=True, resumable=False, tenant="blue", policy="taichi"),
        line(2, guarded=False, resumable=False, outcome="missed", cause="gate", ttft_ms=None),
        line(3, status=429, outcome="failed", cause="capacity", **UNSERVED, **NO_SLO),
        line(4, status=400, outcome="left", **UNSERVED, **NO_SLO),
        line(5, slo_class="batch", ttft_ms=9e6, **NO_SLO),
        line(86_400, outcome="missed", ttft_ms=3000),
    ]
)


@pytest.fixture
def clean(report, tmp_path):
    (tmp_path / "log").write_text(TEXT)
    return report("log --json")


def test_each_figure_has_its_right_value(clean, report):
    total = clean["total"]
    assert total["outcomes"] == {"met": 2, "missed": 2, "failed": 1, "left": 1, "batch": 1}
    assert (total["requests"], total["attainment"]) == (7, 0.4)
    assert total["causes"] == {"capacity": 1, "gate": 1, "unknown": 1}
    assert total["tokens"] == {"input": 500, "cached": 60, "output": 50}
    assert (total["guarded"], total["resumable"], total["described"]) == (2 / 3, 1 / 3, 3)
    assert total["ttft_ms"] == pytest.approx({"p50": 200, "p90": 3000, "p99": 3000}, rel=0.01)
    assert total["queue_ms"]["p99"] == 0
    days = [(group["day"], group["attainment"]) for group in clean["groups"]]
    assert days == [("2026-06-01", 0.5), ("2026-06-02", 0.0)]
    assert "In SLO: 40.0% (2 met, 2 missed, 1 failed)" in report("log")


def test_groups_cross_and_days_are_the_shells(clean, report):
    groups = report("log --json --by Tenant,class --by policy")["groups"]
    assert [(g["tenant"], g["class"], g["policy"], g["requests"]) for g in groups] == [
        *[("blue", "chat", "taichi", 1), ("red", "batch", "", 1)],
        *[("red", "chat", "", 4), ("red", "chat", "taichi", 1)],
    ]
    assert report("log --json --by hour", "NZT-12:45")["groups"][0]["hour"] == "2026-06-02 00:00"
    assert tuple(totals.GROUPINGS) == GROUPINGS


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("--since 2026-06-02", 1),
        ("--until 2026-06-01", 6),
        ("--since '2026-06-01 12:00:01' --until 2026-06-01T14:00:03+02:00", 2),
        (f"--since {EPOCH + 5}", 2),
        ("--since 9999w", 7),
    ],
)
def test_a_period_has_its_start_and_its_last_day(clean, report, flags, count):
    result = report(f"log --json {flags}")
    assert result["total"]["requests"] == count
    assert result["lines_left_out"].get("outside_period", 0) == 7 - count


def test_logs_of_every_release_are_read_together(report):
    result = report(f"{STORED}/0.1.0/requests.jsonl {STORED}/0.2.0/requests.jsonl --json")
    assert result["total"]["tokens"] == {"input": 630, "cached": 304, "output": 42}
    assert (result["total"]["attainment"], result["total"]["guarded"]) == (1, None)
    assert result["lines_left_out"] == {"admin": 11}
    assert "under 100 requests" in result["replays"][0]["skipped"]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        TEXT.rstrip().encode(),
        re.sub(r":(\d+),", r":\1.0,", TEXT).encode(),
        TEXT.replace("\n", "\n\ufeff").encode(),
        b"\0" * 9 + TEXT.encode(),
        "".join(TEXT.splitlines(True)[::-1]).encode(),
        gzip.compress(TEXT[:500].encode()) + gzip.compress(TEXT[500:].encode()),
    ],
    ids="windows cr utf-16 no-end floats joined zeros reversed gzip".split(),
)
def test_a_log_reads_the_same_however_it_was_saved(clean, report, tmp_path, monkeypatch, saved):
    monkeypatch.setattr(files, "_BLOCK", 800)
    (tmp_path / "saved").write_bytes(saved)
    assert report("saved --json") == clean


def test_a_pipe_is_read(clean, report, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    Thread(target=pipe.write_text, args=(TEXT,), daemon=True).start()
    assert report("pipe --json") == clean


def test_what_is_left_out_is_counted_and_changes_nothing(clean, report, tmp_path):
    (tmp_path / "link").symlink_to("log")
    (tmp_path / "log.1.gz").write_bytes(gzip.compress(TEXT.encode()))
    (tmp_path / "notes").write_text("Started\n")
    wrong = [line(9, input_tokens=-1), line(9, duration_ms=1e99), line(9, outcome="fine"), "[1]\n"]
    wrong += ['{"a":' + "[" * 9999 + "\n", "x" * 3 * 2**20 + "\n"]
    others = [line(9, version=2), '{"version":1,"timestamp":5,"action":"reload"}\n']
    (tmp_path / "bad").write_text("".join([*wrong, *others, line(9)[:70], TEXT, line(9)[:5]]))
    names = "bad notes log link ./log log.1.gz"
    result = report(f"{names} --json")
    assert (result["total"], result["groups"]) == (clean["total"], clean["groups"])
    left_out = {"admin": 1, "cut_short": 2, "newer_version": 1, "not_a_request": 7, "repeated": 14}
    assert result["lines_left_out"] == left_out
    assert (result["files_named_again"], result["files_without_requests"]) == (2, ["notes"])
    assert "left out: 14 read before, 1 of admin actions, 2 cut short" in report(names)


def test_the_first_line_that_is_not_understood_is_named(report, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 2**17)
    (tmp_path / "log").write_text(TEXT * 200 + "{\n\n" + line(9, input_tokens=-1) + "Stopped\n")
    fault = report("log --json")["first_not_understood"]
    assert fault.startswith("log, line 1403: ") and "input_tokens" in fault


def test_a_cut_gzip_gives_what_it_has_and_says_so(report, tmp_path):
    (tmp_path / "cut").write_bytes(gzip.compress(TEXT.encode(), compresslevel=0)[:-100])
    assert report("cut --json")["total"]["requests"] == 6
    assert "Read only in part: cut" in report("cut")


def test_percentiles_are_within_their_error_and_no_request_counts_twice(
    report, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "_BLOCK", 10_000)
    monkeypatch.setattr(repeats, "_LONGEST_MERGED", 200)
    random = Random(1)
    times = sorted([round(10 ** random.uniform(-1, 9), 2) for _ in range(1500)] + [1e9])
    lines = [line(at, ttft_ms=ms) for at, ms in enumerate(times)]
    lines += random.choices(lines, k=700)
    random.shuffle(lines)
    (tmp_path / "log").write_text("".join(lines))
    result = report("log --json --no-replay --by hour")
    assert result["lines_left_out"] == {"repeated": 700}
    exact = {name: times[ceil(share * len(times)) - 1] for name, share in totals.RANKS.items()}
    assert result["total"]["ttft_ms"] == pytest.approx(exact, rel=result["percentile_error"])


def test_names_stay_text_and_their_number_is_bounded(report, tmp_path, monkeypatch):
    monkeypatch.setattr(totals, "MOST_GROUPS", 4)
    names = ["\x1b[2J\n\u202e", "$\\nope{$", "<script>租户", "x" * 5000, *map(str, range(60))]
    lines = [
        line(at, tenant=name, model=name, legs=["b"], outcome="missed", cause=name)
        for at, name in enumerate(names)
    ]
    (tmp_path / "log").write_text("".join(lines))
    result = report("log --json --by tenant")
    assert {group["tenant"] for group in result["groups"]} == {*names[:3], "x" * 200}
    assert (result["other_groups"]["requests"], result["total"]["requests"]) == (60, 64)
    causes = result["total"]["causes"]
    assert (len(causes), sum(causes.values())) == (totals.MOST_CAUSES + 1, 64)
    text = report("log --by tenant --plot plot.svg")
    assert text.replace("\n", "").isprintable() and "(all after the first" in text
    picture = (tmp_path / "plot.svg").read_text()
    assert "$\\nope{$" in picture and "<script>" not in picture


def test_a_terminal_gets_a_progress_bar(clean, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress.ProgressLine, "due", True)
    arguments = build_parser().parse_args(["report", str(tmp_path / "log")])
    arguments.run(arguments)
    assert re.search(r"\r\S+\[#{30}\] 100% reading.*\r\x1b\[K$", capsys.readouterr().err, re.S)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", "", "have no requests"),
        ("a,b\n1,2\n", "", "log, line 1: JSON is malformed"),
        (line(0, version=2), "", "newer gateway"),
        ("BZh9", "", "packed with bzip2"),
        (TEXT, "missing", "cannot read missing"),
        (TEXT, ".", "name the files in it"),
        (TEXT, "--since 2027-01-01", "the logs go from 2026-06-01 12:00:00"),
        (TEXT, "--since 01/02/2026", "must be like 2026-01-31"),
        (TEXT, "--since 2026-06-02 --until 2026-05-01", "must be later"),
        (TEXT, "--by user", "must be of day"),
        (TEXT, "--plot plot.txt", "must end in .png"),
        (TEXT, "--plot no/plot.png", "cannot write"),
        (TEXT, "--profile abacus", "abacus"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_gets_one_line_that_names_the_cause(report, tmp_path, content, flags, message):
    (tmp_path / "log").write_text(content)
    error = report(f"log {flags}")
    assert message in error and error.count("\n") == 1
