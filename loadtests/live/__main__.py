"""Runs live load tests: real processes and sockets, on this machine's loopback.

python -m loadtests.live SCENARIO ...
"""

import signal
import sys

from gateway.errors import UsageError
from loadtests.live.flags import flag_parser, scenario_of
from loadtests.live.runner import Lasting, play


def main(arguments=None):
    parser, results = flag_parser(__doc__), []
    flags = parser.parse_args(arguments)
    try:
        with Lasting() as lasting:
            for name in flags.scenarios:
                results += play(scenario_of(name, flags), flags, lasting)
    except (UsageError, FileNotFoundError) as error:
        parser.error(str(error))
    return results


if __name__ == "__main__":
    # So that its processes are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(any(result["void"] for result in main()))
