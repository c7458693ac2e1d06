import gzip

import pytest

from gateway.errors import UsageError
from gateway.lab.workloads.traces import read_trace

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    "2024-01-31 10:00:00.5000000,1200,10\r\n2024-01-31 10:00:02.0000000,30,7\r\n"
)
TIMED = [(1200, 10, 0), (30, 7, 1.5)]
UNTIMED = [(1200, 10, 0), (30, 7, 0)]


def read(tmp_path, data):
    path = tmp_path / "anything.dat"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return read_trace(path)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (AZURE, TIMED),
        ("\ufeffMy trace\n\n" + AZURE.lower().replace(",", ";") + ";;\n\n", TIMED),
        (AZURE.replace(",", "\t").replace("1200", "1,200").encode("utf-16"), TIMED),
        (gzip.compress(AZURE.encode()), TIMED),
        ("Timestamp,Model,Request tokens,Response tokens\n5,A,1200,10\n6,A,9,0\n6.5,B,30,7", TIMED),
        ("num_prefill_tokens,num_decode_tokens,pd_ratio\n1200,10,1.5\n30.0,7,2", UNTIMED),
        ("Output length | Input length\n10 | 1200\n7 | 30", UNTIMED),
        ("input,output,\n1200,10,\n30,7,", UNTIMED),
        ("1200 10\n30 7\n", UNTIMED),
        ('{"prompt_tokens": 1200, "completion_tokens": 10}\n\n{"input": 30, "output": 7}', UNTIMED),
    ],
)
def test_formats_are_known_by_their_content(tmp_path, data, expected):
    assert [(r.prompt, r.output, r.at) for r in read(tmp_path, data)] == expected


@pytest.mark.parametrize("ticks", [1, 10**3, 10**6, 10**9])
def test_unix_times_are_read_in_their_own_unit(tmp_path, ticks):
    rows = "".join(f"{seconds * ticks},30,7\n" for seconds in (1_706_695_200, 1_706_695_203))
    requests = read(tmp_path, "timestamp,input_tokens,output_tokens\n" + rows)
    assert [r.at for r in requests] == pytest.approx([0, 3])


def test_mooncakes_steps_are_spread_and_its_blocks_shared(tmp_path):
    line = '{{"timestamp": {}, "input_length": 600, "output_length": 5, "hash_ids": [0, {}]}}\n'
    requests = read(tmp_path, "".join(line.format(ms, n) for n, ms in enumerate((0, 0, 3000), 1)))
    assert [r.at for r in requests] == [0, 1.5, 3]
    assert requests[1].segments == ((0, 512), (2, 88))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (AZURE + "2024-01-31 10:00:03,many,1\n", "line 4: input tokens"),
        (AZURE + "2024-01-31 10:00:03,5,-1\n", "line 4: output tokens"),
        (AZURE + "2024-01-31 10:00:03,5\n", "line 4: the number of output"),
        (AZURE + "2024-01-31 10:00:03,1,200,5\n", "line 4: 4 values"),
        (AZURE + "01/02/2024 10:00,5,1\n", "line 4: a time"),
        ('{"input": 1, "output": 1}\n{"input": \n', "line 2: not a JSON object"),
        ("a,b,c\n1,2,3\n", "no columns of token counts"),
        ("input,output\n", "no request"),
        (b"\x00\xff\x1b" * 99, "no columns"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, data, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, data)
