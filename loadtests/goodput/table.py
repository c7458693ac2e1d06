"""Makes the tables of docs/results.md, from the stored baseline settings. All is simulated.

    python -m loadtests.goodput.table --traces DIR [TABLE ...] [--only TEXT] [--seeds N ...]

Each measurement is kept in OUT/cells as it comes, so a run can be resumed, and several can share
the work. Delete that folder after a change to the scheduler or the engine model.
"""

import argparse
from pathlib import Path

from loadtests.goodput import figure, markdown, store
from loadtests.goodput.hard import hard_rows
from loadtests.goodput.rows import rows

# Neither the baselines nor the default policy were tuned on these.
SEEDS = (7, 8, 9)
# Each with the number of seeds that it takes unless it is told.
TABLES = {
    "goodput": (markdown.goodput, 1),
    "overload": (markdown.past_goodput, 1),
    "price": (markdown.price, 1),
    "tails": (markdown.tails, 2),
    "no-slos": (markdown.no_slos, 1),
    "kinds": (markdown.other_kinds, 1),
    "sharing": (markdown.sharing, 1),
    "limits": (markdown.limits, 1),
    "hard": (markdown.hard_cases, 1),
    "untold": (markdown.untold, 1),
    "harm": (markdown.harm, 1),
    "rules": (markdown.rules, 3),
}
NAMES = (*TABLES, "plot")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--traces", type=Path, required=True)
    parser.add_argument("--only", default="", help="only rows whose name holds this text")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("loadtests/out"))
    args = parser.parse_args()
    if unknown := [name for name in args.tables if name not in NAMES]:
        parser.error(f"there is no table {unknown[0]!r}; choose from {', '.join(NAMES)}")
    usual, hard = (
        [row for row in of(args.traces) if args.only in row.name] for of in (rows, hard_rows)
    )
    if not (usual or hard):
        parser.error(f"no row's name holds {args.only!r}")
    store.use(args.out / "cells")
    for name in args.tables or NAMES:
        if name == "plot":
            figure.draw(usual, (args.seeds or SEEDS)[0], args.out / "overload.png")
        elif chosen := hard if name == "hard" else usual:
            make, seeds = TABLES[name]
            print(f"{name}\n\n{make(chosen, args.seeds or SEEDS[:seeds])}", flush=True)


if __name__ == "__main__":
    main()
