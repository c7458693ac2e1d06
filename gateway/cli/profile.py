"""Derive a profile from a model and a GPU, and print it to be saved and corrected.

examples:
  taichi-gateway profile --model gpt-oss-120b --gpu h100 > mine.yaml
  taichi-gateway profile --model ./config.json --gpu b200 --kv-cache-dtype fp8
  taichi-gateway plan --profile mine.yaml --workload chat --rate 20
"""

import argparse

from gateway.cli import lab_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a known model, a config.json, or a name on the Hub")
    add("--gpu", required=True, help="h100, h200, b200, mi300x, ..., or GiB,GB/s,TFLOPS")
    lab_flags.add_derivation(parser)


def run(arguments: argparse.Namespace) -> None:
    from gateway.lab.hardware.store import dump_profile

    print(dump_profile(lab_flags.derived_profile(arguments, arguments.model)), end="")
