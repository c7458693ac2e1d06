import shlex
import sys

import pytest

from gateway.cli.main import main


@pytest.fixture
def run(monkeypatch, capsys):
    def call(line):
        monkeypatch.setattr(sys, "argv", ["taichi-gateway", *shlex.split(line)])
        try:
            main()
        except SystemExit as exit:
            return exit.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return call
