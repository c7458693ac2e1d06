"""Keeps each run's result as it comes, so that a long sweep can go on after it was stopped."""

import json

# Every other flag is part of what a run is.
_CHOOSE_RUNS = ("scenarios", "fronts", "loads", "seeds", "results")


def kept(flags, run, play):
    """The result in --results of the `run` with these flags, or else a new one from `play`."""
    if not (path := flags.results):
        return play()
    given = {name: value for name, value in vars(flags).items() if name not in _CHOOSE_RUNS}
    key = json.dumps(run | given, sort_keys=True, default=str)
    for line in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        if line["run"] == key and not line["result"]["void"]:
            return line["result"]
    result = play()
    with path.open("a") as file:
        file.write(json.dumps({"run": key, "result": result}) + "\n")
    return result
