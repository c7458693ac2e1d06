"""Installs vLLM in a virtual environment of its own, which the gateway's versions would not fit."""

import os
import subprocess
import sys
from pathlib import Path

from gateway.errors import UsageError

ROOT = Path(__file__).parents[2]
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def home():
    return Path(os.environ.get("TAICHI_TIMED_VENV") or ROOT / ".venv" / "timed").absolute()


def is_installed():
    stamp = home() / "installed"
    return stamp.is_file() and stamp.read_text() == REQUIREMENTS.read_text()


def install():
    """Returns its `vllm` command."""
    if not is_installed():
        print(f"Installing vLLM in {home()}, which takes a few minutes.", file=sys.stderr)
        pip = [home() / "bin/pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:"]
        try:
            subprocess.run([sys.executable, "-m", "venv", home()], check=True)
            # With its dependencies, since a build for CUDA does not load without its libraries.
            subprocess.run([*pip, "--constraint", REQUIREMENTS, "torch"], check=True)
            subprocess.run([*pip, "--no-deps", "--requirement", REQUIREMENTS], check=True)
        except subprocess.CalledProcessError:
            raise UsageError(f"vLLM could not be installed in {home()}") from None
        (home() / "installed").write_text(REQUIREMENTS.read_text())
    return str(home() / "bin/vllm")
