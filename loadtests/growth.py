"""Each parser's time and peak memory at ten times the size, as ratios. Proportion is about 10.

python -m loadtests.growth
"""

import json
import tempfile
import tracemalloc
from contextlib import suppress
from pathlib import Path
from timeit import repeat

from gateway.apis import CHAT
from gateway.apis.body import Body
from gateway.backends.continuation import Continuation, Defaults
from gateway.backends.metrics_text import samples
from gateway.config import load_settings
from gateway.errors import UsageError
from gateway.http.client import _Collector
from gateway.http.sse import SseParser
from gateway.http.transport import Exchange, Pool, _Connection
from gateway.lab.reports import table
from gateway.lab.workloads.traces import read_trace
from gateway.prompts.prefixes import hash_prefixes
from gateway.prompts.seams import seam_rules
from gateway.prompts.text import prompt_text


def sse(data):
    parser = SseParser(10**9)
    for start in range(0, len(data), 1400):
        parser.feed(data[start : start + 1400])


def http_response(data):
    connection = _Connection()
    connection.exchange = Exchange(Pool("http://127.0.0.1"), b"", _Collector(False))
    for start in range(0, len(data), 1400):
        connection.data_received(data[start : start + 1400])


def request_body(data):
    body = Body(CHAT, data)
    text = prompt_text(body)
    hash_prefixes(body, text, 1000).marks(1000)
    seam_rules(body, text, Continuation(Defaults()), None, False)


def from_file(read):
    def parse(data):
        with tempfile.NamedTemporaryFile() as file, suppress(UsageError):
            Path(file.name).write_bytes(data)
            read(Path(file.name))

    return parse


def body_with(**fields):
    return json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields)


CHUNKED = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
CASES = {
    "SSE, many events": (sse, lambda n: "data: {}\n\n" * 10 * n),
    "SSE, one long event": (sse, lambda n: "data: " + "x" * 1000 * n + "\n\n"),
    "SSE, many lines in one": (sse, lambda n: "data: x\n" * 10 * n + "\n"),
    "HTTP response": (http_response, lambda n: CHUNKED + "5\r\nhello\r\n" * 10 * n),
    "Body, many turns": (
        request_body,
        lambda n: body_with(messages=[{"role": "user", "content": "word " * 100}] * n),
    ),
    # A body may have 1,000 fields.
    "Body, many fields": (
        request_body,
        lambda n: body_with(**{f"f{i}": "x" for i in range(n // 11)}),
    ),
    "Metrics text": (
        lambda data: samples(data.decode(), "vllm:a"),
        lambda n: 'vllm:a{b="c"} 1\nvllm:ab 2\n' * n,
    ),
    "Config": (
        from_file(lambda path: load_settings(path, {})),
        lambda n: "version: 1\nbackends:\n" + "".join(f"- gpu{i}:8000\n" for i in range(n // 5)),
    ),
    "Trace": (from_file(read_trace), lambda n: "time,input,output\n" + "1.5,300,20\n" * n),
}


def cost(parse, data):
    tracemalloc.start()
    parse(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(repeat(lambda: parse(data), number=1, repeat=5)), peak


def main(size=1000):
    rows = [["", "Time", "Memory"]]
    for name, (parse, make) in CASES.items():
        usual, tenfold = (cost(parse, make(n).encode()) for n in (size, 10 * size))
        rows.append([name, *(f"{b / a:.1f}" for a, b in zip(usual, tenfold, strict=True))])
    print(table(rows))


if __name__ == "__main__":
    main()
