"""The commands, run as a user runs them."""

import json
import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from gateway.lab.hardware.store import load_profile
from gateway.lab.processes import free_port
from tests.support import answers
from tests.support.collector import wait_for


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("serve", "backends"),
        ("serve --backend ftp://x", "--backend"),
        ("serve --backend x:1 --policy fastest", "policy"),
        ("serve --backend x:1 --tpot-slo 100", "tpot"),
        ("serve --backend x:1 --decode x:1/", "twice"),
        ("serve --backend x:1 --port 99999", "port"),
        ("serve --config /no/such/file", "cannot read"),
        ("emulate --profile abacus", "abacus"),
        ("emulate --chunk-size 0", "--chunk-size"),
        ("simulate --workload poems", "--workload"),
        ("simulate --trace /no/such/file", "cannot read"),
        ("simulate --backends 1 --policy disaggregated", "--policy"),
        ("simulate --rate nan", "--rate"),
        ("simulate --plot /no/such/folder/a.png", "cannot write"),
        ("simulate --gpu rtx4090 --model llama-3.1-70b --tensor-parallel 1", "no room"),
        ("plan --workload chat", "--rate"),
        ("bench --ttft-slo soon", "--ttft-slo"),
        ("simulate --workload coding-agents", "--sessions"),
        ("simulate --workload chat --sessions 4", "no session"),
        ("simulate --sessions 4 --rate 2", "--rate"),
        ("simulate --sessions 10001", "10,000"),
        ("simulate --sessions 4 --duration 25h", "24 hours"),
        ("simulate --sessions 4 --policy disaggregated", "sticky"),
        ("simulate --sessions 4 --max-model-len 100", "tokens that fit"),
        ("simulate --policy sticky", "--sessions"),
        ("simulate --duration 1m", "needs --sessions"),
        ("simulate --offload-gbps 100", "needs --offload-tokens"),
        ("simulate --weights fp8", "needs --gpu"),
        ("simulate --as-recorded", "no arrival times"),
        ("bench --sessions 4 --sweep", "--sweep"),
        ("bench --workload coding-agents", "--sessions"),
    ],
)
def test_a_wrong_call_exits_2_with_one_line(run, line, cause):
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (2, "", 1) and cause in err


def test_a_port_in_use_and_a_server_that_is_not_there(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in run(f"demo --port {taken.getsockname()[1]}")[2]
    assert "cannot connect" in run(f"bench --url 127.0.0.1:{free_port()}")[2]


def test_the_demos_own_curl_line_works_and_it_ends_its_children(http):
    command = [sys.executable, "-m", "gateway", "demo", "--port", str(free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            said = ""
            while "Ctrl-C" not in said:
                said += (line := demo.stdout.readline())
                assert line, said
            assert "No model is running" in said
            curl = shlex.split(next(line for line in said.splitlines() if "curl -N" in line))
            response = http.post(curl[2], content=curl[-1])
            assert answers.from_response(response).finish_reason == "stop"
            children = psutil.Process(demo.pid).children()
        finally:
            demo.terminate()
    assert len(children) == 4 and not any(child.is_running() for child in children)


def test_simulate_is_seeded_and_reports_and_draws(run, tmp_path):
    line = "simulate --workload code --requests 60 --backends 2 --policy taichi,stock --json"
    code, out, _ = run(f"{line} --plot {tmp_path}/a.png")
    report = json.loads(out)
    ours, stock = report["results"]
    assert code == 0 and report["source"] == "simulated"
    assert 0 < stock["goodput"] < ours["goodput"] and ours["stall_s"]["p99"] > 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    line += " --rate 2"
    assert run(line)[1] == run(line)[1] != run(f"{line} --seed 5")[1]


@pytest.mark.parametrize(
    "load",
    ["--workload code --requests 60 --rate 2", "--workload agents --sessions 3 --duration 8s"],
)
def test_simulate_compares_with_plain_routing_alone_and_says_that_it_is_untuned(run, load):
    report = json.loads(run(f"simulate {load} --backends 2 --json")[1])
    assert [result["name"] for result in report["results"]] == ["taichi", "stock"]
    assert "not tuned" in report["notes"][-1] and "--policy all" in report["notes"][-1]


def test_simulate_searches_for_goodput_only_if_it_is_asked_for_policies_or_json(run):
    line = "simulate --workload code --requests 30 --backends 1"
    said = run(line)[1]
    assert "goodput, requests/s" not in said and "one run at 80% of the bound" in said
    assert "goodput, requests/s" in run(f"{line} --policy stock")[1]
    assert json.loads(run(f"{line} --json")[1])["results"][0]["goodput"] > 0


def test_a_baseline_is_tuned_to_the_same_result_on_one_core_and_on_two(run, monkeypatch):
    line = "simulate --workload code --requests 30 --backends 1 --rate 1 --policy aggregated,stock"
    said = []
    for count in (1, 2):
        monkeypatch.setattr("gateway.lab.cores.core_count", lambda count=count: count)
        said.append(json.loads(run(f"{line} --json")[1])["results"])
    assert said[0] == said[1] and said[0][0]["settings"]["chunk_size"] < 2048


def test_simulate_compares_policies_on_sessions_and_shows_its_hardware(run):
    line = "simulate --workload agents --sessions 3 --backends 2 --duration 8s --gpu h100"
    code, out, _ = run(
        f"{line} --model qwen3-30b-a3b --tensor-parallel 2 --weights fp8 --policy all"
    )
    assert code == 0 and "(4 GPUs); 3 sessions for 8 s" in out
    for said in ("session-admission", "turns/s", "cache hits", "time lost", "8 of 128 experts"):
        assert said in out
    assert "fp8" in out.splitlines()[-2].lower()

    def result(flags):
        return json.loads(run(f"{line} --policy sticky --json {flags}")[1])["results"][0]

    assert result("--ttft-slo 1ms")["attainment"] == 0
    assert result("--ttft-slo 1ms --ttft-per-1k 2s")["attainment"] == 1
    scarce = "--sessions 6 --kv-tokens 10000 --duration 30s"
    assert (
        result(scarce)["cache_hits"] + 0.1
        < result(f"{scarce} --offload-tokens 99000")["cache_hits"]
    )


def test_a_trace_as_recorded_is_played_whole_at_its_own_rate(run, emulators, tmp_path):
    (table := tmp_path / "t.csv").write_text("time,input,output\n0,90,2\n0.05,50,2\n0.1,70,2\n")
    for command in ("simulate --policy stock", f"bench --url {emulators[0].url}"):
        (result,) = json.loads(run(f"{command} --trace {table} --as-recorded --json")[1])["results"]
        assert (result["requests"], result["rate"], result["errors"]) == (3, 20, {})


def test_bench_keeps_sessions_alive(run, emulators):
    flags = "--workload agents --sessions 2 --duration 300ms"
    code, out, _ = run(f"bench --url {emulators[0].url} {flags}")
    assert code == 0 and "turns/s" in out and "longest wait" in out


def test_bench_compares_two_urls_and_fits_a_profile(run, processes, emulators, tmp_path):
    urls = [processes.start("emulate", "--speed", "5"), emulators[0].url]
    processes.wait_until_up(urls[0])
    flags = "--workload code --requests 12 --rate 20 --ttft-slo 30s --tpot-slo 5s"
    results = json.loads(run(f"bench --url {urls[0]} --url {urls[1]}/v1 {flags} --json")[1])[
        "results"
    ]
    assert [(r["name"], r["requests"], r["attainment"]) for r in results] == [
        (u, 12, 1) for u in urls
    ]
    assert run(f"bench --url {urls[0]} --fit-profile {tmp_path}/p.yaml")[0] == 0
    fitted = load_profile(str(tmp_path / "p.yaml"))
    assert (fitted.kv_tokens, fitted.notes) == (220_000, ())


def test_an_interrupted_bench_reports_what_it_has(emulators):
    url = emulators[0].url
    flags = ["--url", url, "--workload", "code", "--requests", "9999", "--rate", "5", "--json"]
    command = [sys.executable, "-m", "gateway", "bench", *flags]
    # A shell's background job ignores SIGINT, and its children would too.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as bench:
        signal.signal(signal.SIGINT, before)
        assert b"done" in bench.stderr.readline()
        bench.send_signal(signal.SIGINT)
        wait_for(lambda: bench.poll() is not None)
        assert bench.returncode == 130 and b"Traceback" not in bench.stderr.read()
        assert 0 < json.load(bench.stdout)["results"][0]["requests"] < 9999
