"""The `taichi-gateway` command."""

import argparse
import sys
from typing import NoReturn

from gateway import __version__
from gateway.cli import bench, demo, doctor, emulate, plan, profile, report, serve, simulate
from gateway.errors import UsageError
from gateway.telemetry.logs import start_logging

COMMANDS = {
    "serve": serve,
    "demo": demo,
    "emulate": emulate,
    "simulate": simulate,
    "plan": plan,
    "profile": profile,
    "bench": bench,
    "doctor": doctor,
    "report": report,
}
_EXAMPLES = """examples:
  taichi-gateway demo --compare
  taichi-gateway doctor --backend gpu1:8000 --backend gpu2:8000
  taichi-gateway serve --backend gpu1:8000 --backend gpu2:8000
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="taichi-gateway",
        description="TaiChi scheduling in front of vLLM.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"taichi-gateway {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main() -> None:
    start_logging()
    try:
        arguments = build_parser().parse_args()
        _allow_many_sockets()
        arguments.run(arguments)
    except UsageError as error:
        print(f"taichi-gateway: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        sys.stdout = None
        sys.exit(141)


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
