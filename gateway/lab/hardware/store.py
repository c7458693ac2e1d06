"""Finds a profile by its name or in a file, and saves one."""

import json
from dataclasses import MISSING, asdict, fields
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import create_model

from gateway.config.files import read_yaml
from gateway.config.values import Section, validate
from gateway.errors import UsageError
from gateway.lab.hardware.profile import A100, Profile

_KEYS: dict[str, Any] = {"version": (Literal[1, "1"], ...)} | {
    key.name: (key.type, ... if key.default is MISSING else key.default) for key in fields(Profile)
}
_ProfileFile = create_model("Profile", __base__=Section, **_KEYS)


def built_in_profiles() -> dict[str, Profile]:
    measured = json.loads(files(__package__).joinpath("measured.json").read_bytes())
    return {p.name: p for p in (A100, *(Profile(**each) for each in measured["profiles"]))}


def load_profile(name: str) -> Profile:
    """A built-in profile may be named by any beginning that is its alone, such as `a100`."""
    if (path := Path(name)).is_file():
        try:
            saved = validate(_ProfileFile, read_yaml(path))
        except UsageError as error:
            raise UsageError(f"profile {name}: {error}") from None
        profile = Profile(**saved.model_dump(exclude={"version"}))
        if profile.experts_ms and not profile.expert_share:
            raise UsageError(f"profile {name}: experts_ms needs an expert_share above 0")
        return profile
    profiles = built_in_profiles()
    found = [p for known, p in profiles.items() if known.startswith(name.strip().lower())]
    if len(found) != 1:
        raise UsageError(f"profile {name!r:.80} is not a file, nor one of {', '.join(profiles)}")
    return found[0]


def dump_profile(profile: Profile) -> str:
    values = {
        k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in asdict(profile).items()
    }
    return yaml.safe_dump({"version": 1} | values, sort_keys=False, width=100)
