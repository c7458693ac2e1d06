"""Start four emulated backends and a gateway, and print how to call it. Needs no network.

examples:
  taichi-gateway demo
  taichi-gateway demo --port 9000
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8080, help="default 8080")


def run(arguments: argparse.Namespace) -> None:
    from gateway.api.server import listen
    from gateway.lab.demo import run_demo

    run_demo(listen("127.0.0.1", arguments.port))
