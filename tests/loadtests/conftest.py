import json
import os
import sys
from pathlib import Path

import pytest


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Its command. It is also last on the path as redis-server, which a gateway can do without."""
    command = tmp_path / "redis-server"
    script = Path(__file__).with_name("stand_in.py")
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{script}" "$@"\n')
    command.chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{tmp_path}")
    return str(command)


@pytest.fixture
def tokenizer(tmp_path):
    """A folder, so that nothing is downloaded."""
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    values = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(values | {"added_tokens": []}))
    return str(tmp_path)
