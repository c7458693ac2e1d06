"""Start four emulated backends and a gateway, and print how to call it. Needs no network.

examples:
  taichi-gateway demo
  taichi-gateway demo --compare
  taichi-gateway demo --load --rate 4 --port 9000
"""

import argparse

from gateway.cli import values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=int, default=8080, help="default 8080")
    add("--load", action="store_true", help="send it a mix of chat, code and long summaries")
    add("--compare", action="store_true", help="send that load to plain routing too, side by side")
    add("--rate", type=values.positive, default=7.0, help="requests a second; default 7")
    add(
        "--duration",
        type=values.duration,
        metavar="TIME",
        help="stop the load after this, and exit",
    )


def run(arguments: argparse.Namespace) -> None:
    from gateway.errors import UsageError
    from gateway.http.server import listen
    from gateway.lab.demo.show import Demo, run_demo

    if arguments.rate > 100:
        raise UsageError("argument --rate: must be at most 100")
    loaded = arguments.load or arguments.compare or arguments.duration
    demo = Demo(arguments.compare, arguments.rate if loaded else 0.0, arguments.duration)
    run_demo(listen("127.0.0.1", arguments.port), demo)
