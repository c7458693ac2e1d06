"""Traces as other projects publish them, and as other programs export them."""

import json

import pytest

from gateway.cli.main import build_parser
from gateway.errors import UsageError
from gateway.lab.workloads.files import read_workload

COUNTS = ",input_tokens,output_tokens\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def read(path):
    def call(data):
        if isinstance(data, list):
            data = "".join(json.dumps(row) + "\n" for row in data)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_workload(path).rows

    return call


@pytest.fixture
def simulate(path, capsys):
    def run(text, *flags):
        path.write_text(text)
        fixed = "simulate", "--trace", str(path), "--policy", "stock", "--json"
        arguments = build_parser().parse_args([*fixed, *flags])
        arguments.run(arguments)
        return json.loads(capsys.readouterr().out)

    return run


def timed(name, *times):
    return f'"{name}"{COUNTS}' + "".join(f'"{time}",30,7\n' for time in times)


def hashed(time, tokens, ids, **more):
    return {"timestamp": time, "input_length": tokens, "output_length": 9, "hash_ids": ids} | more


def chat(time, tokens, ids):
    return hashed(time, tokens, ids, chat_id=1, parent_chat_id=-1, turn=1)


def shared(requests):
    """The tokens of each prompt that an earlier one had."""
    seen, counts = set(), []
    for request in requests:
        counts.append(sum(length for name, length in request.segments if name in seen))
        seen |= {name for name, _ in request.segments}
    return counts


def test_bailian_has_seconds_and_blocks_of_16(read):
    rows = [chat(61.1, 48, [7, 8, 9]), chat(62.1, 40, [7, 3, 4]), chat(64.1, 70, [7, 8, 9, 5, 6])]
    requests = read(rows)
    assert [r.at for r in requests] == pytest.approx([0, 1, 3])
    assert shared(requests) == [0, 16, 48]


@pytest.mark.parametrize("block", [16, 64, 100, 512])
@pytest.mark.parametrize("last", [[], [99]], ids=["whole blocks", "partial block"])
def test_an_equal_block_is_shared_only_after_an_equal_beginning(read, block, last):
    rows = [
        chat(0, 3 * block, [1, 2, 3]),
        chat(1, 3 * block, [4, 2, 3]),
        chat(2, 3 * block + 5, [1, 2, 5, *last]),
        chat(3, 20 * block, [4, 2, 3, *range(10, 27)]),
    ]
    assert shared(read(rows)) == [0, 0, 2 * block, 3 * block]


def test_lmbenchs_uneven_blocks_share_their_part_of_a_prompt(read, caplog):
    prompts = [(1020, [*range(30)]), (1500, [*range(10), *range(50, 90)]), (1020, [*range(30)])]
    times = [str((1_750_000_000 + n) * 10**9) for n in range(3)]
    requests = read([hashed(time, *prompt) for time, prompt in zip(times, prompts, strict=True)])
    assert [(r.at, r.prompt) for r in requests] == [(0, 1020), (1, 1500), (2, 1020)]
    assert shared(requests) == [0, 340, 1020]
    assert "uneven size, 32 tokens" in caplog.text


def test_mooncakes_ids_may_cover_only_a_start_and_be_saved_as_csv(read):
    head = "timestamp,input_length,output_length,hash_ids\n"
    requests = read(head + '0,9000,5,"[1, 2]"\n2000,1100,5,"[1, 2]"')
    assert ([r.at for r in requests], shared(requests)) == ([0, 2], [0, 1024])


def test_unix_seconds_beside_hash_ids_are_seconds(read):
    assert read([hashed(1_750_000_000 + n, 600, [1, 2]) for n in (0, 4)])[1].at == 4


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("timestamp [UTC]", "3/4/2026, 11:59:59.500 AM", "3/4/2026, 12:00:01.000 PM"),
        ("TimeGenerated [UTC]", "1/31/2026 11:59:59.5 PM", "2/1/2026 12:00:01 AM"),
        ("startTime", "2026-03-04T09:00:00.500Z", "2026-03-04T10:00:02+01:00"),
        ("created_at", "2026-03-04 09:00:00.5+00", "2026-03-04 09:00:02 +0000"),
        ("@timestamp", "Mar 4, 2026 @ 09:00:00.500", "Mar 4, 2026 @ 09:00:02.000"),
        ("Date", "31.01.2026 23:59:59,5", "01.02.2026 00:00:01"),
        ("time", "2026/3/4 9:00:00.5", "2026/3/4 9:00:02"),
        ("arrival_time_ns", 0, 1_500_000_000),
        ("Time (ms)", 500, 2000),
        ("time (\u00b5s)", 0, 1_500_000),
        ("timestampMs", 0, 1500),
        ("ts", 1_750_000_000_000, 1_750_000_001_500),
    ],
)
def test_times_are_found_and_read_with_no_warning(read, caplog, name, first, second):
    assert [r.at for r in read(timed(name, first, second))] == pytest.approx([0, 1.5])
    assert not caplog.text


def test_a_date_and_a_time_in_two_columns_are_joined(read):
    requests = read(f"Date,Time{COUNTS}2026-03-04,23:59:59,30,7\n2026-03-05,0:00:02,30,7")
    assert requests[1].at == 3


def test_litellms_spend_log_is_played_at_its_start_times(read, caplog):
    requests = read(
        "request_id,prompt_tokens,completion_tokens,endTime,startTime,messages\n"
        f'a,30,7,2026-03-04 09:00:09,2026-03-04 09:00:00,"{"x" * 200_000}\nmore"\n'
        "b,0,0,2026-03-04 09:00:01,2026-03-04 09:00:01,\n"
        "c,12,0,2026-03-04 09:00:01,2026-03-04 09:00:01,\n"
        "d,,,2026-03-04 09:00:01,2026-03-04 09:00:01,\n"
        "e,40,8,2026-03-04 09:00:03,2026-03-04 09:00:02,\n"
    )
    assert [(r.at, r.prompt) for r in requests] == [(0, 30), (2, 40)]
    assert "with no input tokens: 2, from line 4" in caplog.text
    assert "with no output tokens: 1, from line 5" in caplog.text


def test_anthropics_input_tokens_get_their_cached_part(read):
    usage = {"output_tokens": 5, "cache_creation_input_tokens": 200}
    rows = [usage | {"input_tokens": n, "cache_read_input_tokens": 9000} for n in (3, 0)]
    assert [r.prompt for r in read(rows)] == [9203, 9200]


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (timed("Ankunft", 0, 2), "if they are in 'Ankunft', give --time-column"),
        (timed("timestamp", 0, 2000), "to be in s, which makes 0.0005 requests/s"),
        (timed("time", *["2026-03-04 09:00"] * 2, "2026-03-04 09:01"), "arrive in bursts"),
        (timed("time", *["1.75E+09"] * 2), "never changes"),
        (f"time,start_time{COUNTS}1,5,30,7\n2,6,30,7", "from 'time', not from 'start_time'"),
        (f"model{COUNTS}a,30,7\nTotal,30,7", "of totals: 1, from line 3"),
        (f"channel{COUNTS}a,30,7\n#general,30,7\n# A note", "start with #: 1, from line 3"),
        ('put": 3}\n{"input": 3, "output": 3}', "only in part: 1, from line 1"),
    ],
)
def test_what_is_assumed_or_left_out_is_said(read, caplog, data, warning):
    read(data)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (timed("time", 46085.37501, 46085.37504), "spreadsheet's date.*--time-unit days or s"),
        ([hashed(n, 128, [1, 2]) for n in (0, 900)], "--time-unit s or ms"),
        ([hashed(n, 600, [1, 2]) for n in (0.5, 1.5)], "--time-unit s or ms"),
        (timed("time", "01/02/2026 10:00", "02/02/2026 10:00"), "line 3: .*day or its month"),
        (timed("time", "2026-03-04 09:00:00", 46085.37501), "line 3: .*other times are dates"),
        ([{"input": 1, "output": 1, "time": 1.75e9}, {"input": 1, "output": 1}], "2: a time is"),
        (f"start_time,num_model_requests{COUNTS}0,40,9000,700", "line 2: .*several requests"),
        ('input,output,note\n1,1,a\n2,2,"open\n3,3,c\n', "line 3: a quote is not closed"),
        ("input,output,Input\n1,1,2", "two columns named 'Input'"),
        ("\n", "is empty"),
        (b"PK\x03\x04", "workbook"),
        ("version https://git-lfs.github.com/spec/v1\nsize 5", "git lfs pull"),
    ],
)
def test_what_would_be_misread_is_refused(read, data, cause):
    with pytest.raises(UsageError, match=cause):
        read(data)


@pytest.mark.parametrize(
    ("text", "flags", "rate"),
    [
        (timed("time", 46085.375, 46085.37501), ["--time-unit", "days"], 1 / 0.864),
        (timed("time", 46085.25, 46085.75), ["--time-unit", "s"], 2),
        (timed("Ankunft", 0, 250), ["--time-column", "ankunft", "--time-unit", "ms"], 4),
        (timed("\u65f6\u95f4", 0, 4), ["--time-column", "\u65f6\u95f4"], 0.25),
    ],
)
def test_flags_name_the_column_and_its_unit(simulate, text, flags, rate):
    (result,) = simulate(text, "--as-recorded", *flags)["results"]
    assert result["rate"] == pytest.approx(rate, rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--time-column", "when"], "has no 'when', only 'time', 'input_tokens'"),
        (["--time-column", "none"], "has no arrival times"),
        (["--time-unit", "ms"], "holds dates"),
    ],
)
def test_a_flag_that_does_not_fit_the_trace_is_refused(simulate, flags, cause):
    with pytest.raises(UsageError, match=cause):
        simulate(timed("time", "2026-03-04 09:00", "2026-03-04 09:01"), "--as-recorded", *flags)


def test_a_run_says_that_it_plays_only_a_stretch_and_was_capped(simulate, caplog):
    report = simulate(timed("time_s", *range(50)), "--requests", "1")
    assert "a stretch of 1 of its 50 requests" in caplog.text
    assert report["results"][0]["goodput"] == report["bound"]
    assert "capped" in report["notes"][-1]
