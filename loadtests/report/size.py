"""The CPU time and the memory of a report on a long log.

python -m loadtests.report.size [--lines 10000000] [--folder DIR]

The log is a week of one simulated run of the mixed workload, over and over. It takes 10 GB.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import msgspec

from gateway.lab.hardware.profile import A100
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.workloads.synthetic import BUILT_IN
from loadtests.report.simulated_logs import EPOCH, simulated_log

BACKENDS, RATE, REQUESTS, FILES = 12, 16.5, 3000, 7


def write_logs(folder, count):
    requests = BUILT_IN["mixed"]().sample(RATE, REQUESTS, 0)
    records = simulated_log(requests, [A100] * BACKENDS, Deployment("taichi"))
    for number, record in enumerate(records):
        record.tenant, record.key = f"team-{number % 20}", "sha256:69e9ba34"
        # The simulator has no text, whose marks are a third of a real line.
        marks = range(256, record.input_tokens, 256 + record.input_tokens // 12)
        record.prefix = [(10**14 + 10**6 * number + tokens, tokens) for tokens in marks]
    # All but its time is encoded once, or writing would take longer than reading.
    times = [record.timestamp - EPOCH for record in records]
    rests = [msgspec.json.encode(record).split(b",", 2)[2] for record in records]
    paths, rounds, size = [], range(-(-count // REQUESTS)), 0
    for index in range(FILES):
        paths.append(folder / f"requests.jsonl.{FILES - index}")
        with paths[-1].open("wb") as file:
            for turn in rounds[len(rounds) * index // FILES : len(rounds) * (index + 1) // FILES]:
                start, left = EPOCH + turn * REQUESTS / RATE, count - turn * REQUESTS
                lines = zip(times[:left], rests, strict=False)
                form = b'{"version":1,"timestamp":%.4f,%s\n'
                size += file.write(b"".join([form % (start + at, rest) for at, rest in lines]))
    return paths, size


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=10_000_000)
    parser.add_argument("--folder", help="where the log is kept meanwhile")
    flags = parser.parse_args(arguments)
    with TemporaryDirectory(dir=flags.folder) as folder:
        paths, size = write_logs(Path(folder), flags.lines)
        command = [sys.executable, "-m", "gateway", "report", *paths, "--by=day,tenant", "--json"]
        began = monotonic()
        report = json.loads(subprocess.check_output(command))
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{report['total']['requests']:,} requests in {size / 1e9:.1f} GB of lines: "
        f"{used.ru_utime + used.ru_stime:.0f} s of CPU, {monotonic() - began:.0f} s in all, "
        f"{used.ru_maxrss * 1024 / 1e6:.0f} MB at most (measured)."
    )
    print(json.dumps(report["replays"]))


if __name__ == "__main__":
    main()
