"""The OpenAI package's default call beside batch work, on two emulators with no settings.

python -m loadtests.guarded [--seconds 60] [--policy taichi]

The gateway's own log is then simulated, which checks that the simulator knows such calls.
"""

import argparse
import asyncio
import json
from pathlib import Path
from random import Random
from time import monotonic

import httpx
import openai

from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import attainment
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.files import read_workload
from loadtests.rig import PLAIN_HTTP, Rig

BATCH_CHATS, WORDS, TOKENS, EVERY = 16, 4000, 100, 1.5


async def play(url, seconds):
    http, random = httpx.AsyncClient(**PLAIN_HTTP), Random(0)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", http_client=http, max_retries=0)
    ends, whole = monotonic() + seconds, {"ignore_eos": True}

    async def batch_work():
        while monotonic() < ends:
            text = " ".join(random.choices(["river", "stone", "cloud", "garden"], k=WORDS))
            await client.chat.completions.create(
                model="emulated",
                messages=[{"role": "user", "content": text}],
                max_tokens=20,
                service_tier="flex",
            )

    async def call(number):
        await asyncio.sleep(3 + EVERY * number)
        began, question = monotonic(), f"Question {number}"
        await client.responses.create(
            model="emulated", input=question, max_output_tokens=TOKENS, extra_body=whole
        )
        return monotonic() - began

    async with client:
        calls = asyncio.gather(*map(call, range(int((seconds - 8) / EVERY))))
        return (await asyncio.gather(calls, *(batch_work() for _ in range(BATCH_CHATS))))[0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--policy", default="taichi")
    flags = parser.parse_args(arguments)
    with Rig() as rig:
        log = Path(rig.path(), "requests.jsonl")
        url = rig.gateway(rig.emulators(2), request_log=str(log), policy=flags.policy)
        times = sorted(asyncio.run(play(url, flags.seconds)))
        # Its log is whole once it has stopped.
        rig.children[url].terminate()
        rig.children[url].wait()
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        requests = read_workload(log, True).as_recorded()
    calls = [line for line in lines if line["slo_class"] != "batch"]
    met = sum(line["outcome"] == "met" for line in calls)
    print(f"Emulated: {met} of {len(calls)} calls in SLO, beside {len(lines) - len(calls)} chats.")
    print(f"They took {times[len(times) // 2]:.1f} s at the median, and {times[-1]:.1f} s at most.")
    print(
        f"The last had {calls[-1]['ttft_slo_ms']:.0f} ms, and {calls[-1]['tpot_slo_ms']} a token."
    )
    outcomes = Simulator([A100] * 2, Deployment(flags.policy)).run(requests).outcomes
    share = attainment([o for o in outcomes if not o.request.slo.is_batch])
    print(f"Simulated from its log: {share:.1%} in SLO.")


if __name__ == "__main__":
    main()
