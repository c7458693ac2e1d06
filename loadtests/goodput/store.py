"""Keeps each measurement in a file of its own, so that a run of the suite can be resumed."""

import json
import re
from functools import wraps
from pathlib import Path

_folder = Path("loadtests/out/cells")


def use(folder):
    global _folder
    _folder = folder
    folder.mkdir(parents=True, exist_ok=True)


def kept(measure):
    """Its arguments name the file. Nothing notices a change to the code: delete the folder then."""

    @wraps(measure)
    def read_or_measure(*arguments):
        words = [measure.__name__, *(str(getattr(each, "name", each)) for each in arguments)]
        path = _folder / f"{re.sub(r'[^a-z0-9.]+', '-', ' '.join(words).lower())}.json"
        if not path.exists():
            unfinished = path.with_suffix(".part")
            unfinished.write_text(json.dumps(measure(*arguments)))
            unfinished.replace(path)
        return json.loads(path.read_text())

    return read_or_measure
