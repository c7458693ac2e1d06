"""Fits the engine model to others' kernel timings, and replays their real vLLM runs on it.

    python -m loadtests.engine_model --measurements DIR [--write]

DIR holds the measurements of casys-kaist/LLMServingSim (MIT), one folder for each GPU and model.
Only the per-step overhead and the all-reduce are fitted to a run, and to its first 100 requests.
"""

import argparse
import csv
import json
from collections import defaultdict
from dataclasses import asdict, replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy

from gateway.lab.hardware import roofline
from gateway.lab.hardware.gpus import GPUS
from gateway.lab.hardware.profile import Profile
from gateway.lab.hardware.shapes import MODELS
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import Request

STORE = Path(roofline.__file__).with_name("measured.json")
FITTED_ON = 100


def read(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def relative_fit(rows, times):
    x, y = numpy.array(rows, float), numpy.array(times, float)
    return numpy.linalg.lstsq(x / y[:, None], numpy.ones(len(y)))[0]


def from_kernels(folder, meta):
    gpu, model = folder.name.removesuffix("-tp2").split("-", 1)
    engine, shape = meta["engine_kwargs"], MODELS[model]
    layers = shape["num_hidden_layers"]
    as_in_the_run = replace(GPUS[gpu], memory_share=0.9)
    derived = roofline.derive(folder.name, as_in_the_run, shape, engine["tensor_parallel_size"])

    dense, head = defaultdict(float), defaultdict(float)
    repeats = {"embedding": 1, "final_layernorm": 1, "layernorm": 2 * layers}
    for row in read(folder / "dense.csv"):
        dense[int(row["tokens"])] += (
            float(row["time_us"]) / 1000 * repeats.get(row["layer"], layers)
        )
    for row in read(folder / "per_sequence.csv"):
        head[int(row["sequences"])] += float(row["time_us"]) / 1000
    head_fixed, sequence_ms = relative_fit([(1, n) for n in head], list(head.values()))

    tokens, times = numpy.array(list(dense), float), numpy.array(list(dense.values()))
    fits = []
    for knee in numpy.arange(1.2, 5, 0.1):
        a, b = relative_fit([(1, n**knee) for n in tokens], times**knee)
        error = numpy.abs((a + b * tokens**knee) ** (1 / knee) / times - 1).mean()
        fits.append((error, knee, a ** (1 / knee), b ** (1 / knee)))
    _, knee, weights_ms, token_ms = min(fits)

    kv = meta.get("kv_cache")
    kv_tokens = kv["num_gpu_blocks"] * kv["block_size"] if kv else derived.kv_tokens
    # Steps that this server could really run when busy, at contexts of a few thousand tokens.
    rows, times = [], []
    for row in read(folder / "attention.csv"):
        chunk, before, decodes, context = (int(row[key]) for key in list(row)[:4])
        fits = decodes <= engine["max_num_seqs"] and decodes * context <= kv_tokens
        if fits and decodes >= 8 and 512 <= context <= 4096 and before <= 4096:
            read_kv = decodes * context
            rows.append(
                (1, chunk * (before + chunk / 2), read_kv * (not chunk), read_kv * bool(chunk))
            )
            times.append(float(row["time_us"]) / 1000 * layers)
    attention_fixed, prefill_ms, decode_ms, mixed_ms = relative_fit(rows, times)

    return derived, replace(
        derived,
        overhead_ms=head_fixed + attention_fixed,
        weights_ms=weights_ms,
        token_ms=token_ms,
        knee=knee,
        sequence_ms=sequence_ms,
        prefill_attention_ms=prefill_ms,
        decode_attention_ms=decode_ms,
        all_reduce_ms=0.0,
        kv_tokens=kv_tokens,
        mixed_step_factor=mixed_ms / decode_ms,
        max_sequences=engine["max_num_seqs"],
    )


def replay(profile, chunk_size, records):
    start = records[0]["queued_ts"]
    requests = [Request(r["input_toks"], r["output_toks"], r["queued_ts"] - start) for r in records]
    # The real times are counted from the engine's own queue.
    engine = replace(profile, jitter=0, reach_ms=0)
    run = Simulator([engine], Deployment("stock", chunk_size)).run(requests)
    return list(zip(sorted(run.outcomes, key=lambda o: o.request.at), records, strict=True))


def errors(profile, chunk_size, records):
    """The model's mean TTFT and TPOT over the real ones, less 1, on the requests not fitted to."""
    outcomes, real = zip(*replay(profile, chunk_size, records)[FITTED_ON:], strict=True)
    ttft = fmean(r["first_token_ts"] - r["queued_ts"] for r in real)
    tpot = fmean((r["last_token_ts"] - r["first_token_ts"]) / (r["output_toks"] - 1) for r in real)
    return fmean(o.ttft for o in outcomes) / ttft - 1, fmean(o.tpot for o in outcomes) / tpot - 1


def fit_overheads(profile, chunk_size, records):
    @cache
    def badness(candidate):
        """The squared errors in the times of each request's first and last tokens."""
        return sum(
            (r["queued_ts"] + o.ttft - r["first_token_ts"]) ** 2
            + (r["queued_ts"] + o.end_to_end - r["last_token_ts"]) ** 2
            for o, r in replay(candidate, chunk_size, records)[:FITTED_ON]
        )

    def neighbours(centre, scale):
        for i, j in product((0, -1, 1), (0, -1, 1) if profile.gpus > 1 else (0,)):
            overhead, reduce = (
                centre.overhead_ms + i * scale,
                centre.all_reduce_ms + j * scale / 100,
            )
            if min(overhead, reduce) >= 0:
                yield replace(centre, overhead_ms=overhead, all_reduce_ms=reduce)

    best = profile
    for scale in (2.0, 0.5, 0.125):
        while (better := min(neighbours(best, scale), key=badness)) != best:
            best = better
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measurements", type=Path, required=True)
    parser.add_argument("--write", action="store_true", help="store the profiles in the package")
    args = parser.parse_args()
    profiles: list[Profile] = []
    print("| Run | Mean TTFT | Mean TPOT | TPOT, from the data sheet alone |\n|---|---|---|---|")
    for folder in sorted(path.parent for path in args.measurements.glob("*/meta.json")):
        meta = json.loads((folder / "meta.json").read_text())
        records = [
            json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()
        ]
        records.sort(key=lambda record: record["queued_ts"])
        chunk_size = meta["engine_kwargs"]["max_num_batched_tokens"]
        derived, profile = from_kernels(folder, meta)
        profiles.append(fit_overheads(profile, chunk_size, records))
        ttft, tpot = errors(profiles[-1], chunk_size, records)
        derived = replace(derived, max_sequences=profile.max_sequences)
        _, by_sheet = errors(derived, chunk_size, records)
        print(f"| {folder.name} | {ttft:+.1%} | {tpot:+.1%} | {by_sheet:+.1%} |", flush=True)
    if args.write:
        rounded = [
            {
                k: float(f"{v:.4g}") if isinstance(v, float) else v
                for k, v in asdict(p).items()
                if k not in ("experts_ms", "expert_share", "vllm_flags", "notes")
            }
            for p in profiles
        ]
        credit = "Fitted to measurements of vLLM 0.19 by casys-kaist/LLMServingSim (MIT licence)."
        STORE.write_text(json.dumps({"credit": credit, "profiles": rounded}, indent=1) + "\n")


if __name__ == "__main__":
    main()
