"""The seeded fault simulation at length.

python -m loadtests.faults [--runs 3000]

`--first SEED --runs 1` repeats a run that failed. That can take a few tries: the sockets are real.
"""

import argparse
import logging
import sys
import traceback
from collections import Counter

from tests.support.chaos import run_seed


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3000)
    args = parser.parse_args(arguments)
    logging.disable(logging.CRITICAL if args.runs > 1 else logging.NOTSET)
    tally = Counter()
    for seed in range(args.first, args.first + args.runs):
        try:
            tally.update(run_seed(seed))
        except AssertionError as error:
            tally["failed runs"] += 1
            traceback.print_exc() if args.runs == 1 else print(f"{error!s:.400}", flush=True)
    print(f"{args.runs} runs:", ", ".join(f"{count:.0f} {what}" for what, count in tally.items()))
    sys.exit(bool(tally["failed runs"]))


if __name__ == "__main__":
    main()
