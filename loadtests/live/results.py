"""Keeps each run's result as it comes, so that a long sweep can go on after it was stopped."""

import json

# Every other flag is part of what a run is.
_CHOOSE_RUNS = ("scenarios", "fronts", "loads", "seeds", "results")


def found(flags, run):
    """The result in --results of the `run` with these flags, unless it is void."""
    path, key = flags.results, _key(flags, run)
    lines = map(json.loads, path.read_text().splitlines() if path and path.exists() else ())
    results = (line["result"] for line in lines if line["run"] == key)
    return next((result for result in results if not result["void"]), None)


def keep(flags, run, result):
    if flags.results:
        with flags.results.open("a") as file:
            print(json.dumps({"run": _key(flags, run), "result": result}), file=file)
    return result


def _key(flags, run):
    given = {name: value for name, value in vars(flags).items() if name not in _CHOOSE_RUNS}
    return json.dumps(run | given, sort_keys=True, default=str)
