"""Long and short prompts on one real llama.cpp server, with and without the gateway.

    python -m loadtests.one_server --gguf FILE [--slots 4]

The rate is 85% of what the server does when it is given one request at a time.
"""

import argparse
from time import monotonic

import uvloop

from gateway.lab.bench.prompts import Prompts
from gateway.lab.bench.target import Calling, Target
from gateway.lab.processes import free_port
from gateway.lab.reports import comparison
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import mix
from loadtests.rig import Rig, bench


def long_and_short(slo):
    outputs = synthetic.lognormal(16, 0.4, 8, 40)
    short = synthetic.independent("short", synthetic.lognormal(70, 0.3, 45, 150), outputs, slo)
    long = synthetic.independent("long", synthetic.lognormal(500, 0.3, 300, 900), outputs, slo)
    return mix("long and short", [(0.7, short), (0.3, long)])


async def seconds_each(url, requests):
    target = Target(url, Calling())
    await target.prepare()
    began = monotonic()
    for number, request in enumerate(requests):
        await target.call(Prompts("pace", 0, True).fields(number, request), request.output)
    return (monotonic() - began) / len(requests)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--slots", default="1")
    args = parser.parse_args()
    workload, port = long_and_short(synthetic.slo("laptop", 5, 200)), free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "--offline", "-t", "1", "-np", args.slots]
    with Rig() as rig:
        url = rig.start_other(["llama-server", "-m", args.gguf, *flags], port)
        rig.wait_until_up(url)
        rate = 0.85 / uvloop.run(seconds_each(url, workload.sample(1.0, 20, 0)))
        results = [bench("direct", url, workload, rate, args.requests)]
        gateway = rig.gateway([url])
        bench("settling", gateway, workload, rate, 15, seed=1)
        results.append(bench("gateway", gateway, workload, rate, args.requests))
    print(comparison(results))


if __name__ == "__main__":
    main()
