import json
import shlex
import sys
import time

import pytest

from gateway.cli.main import main


@pytest.fixture
def report(monkeypatch, capsys, tmp_path):
    """Runs the command in `tmp_path`, in UTC. It gives the JSON, the text, or the error."""

    def call(line, zone="UTC"):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setenv("TZ", zone)
            patch.setattr(sys, "argv", ["taichi-gateway", "report", *shlex.split(line)])
            time.tzset()
            try:
                main()
            except SystemExit as exit:
                assert exit.code == 2
                return capsys.readouterr().err
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    yield call
    time.tzset()
