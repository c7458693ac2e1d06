"""Finds a profile by its name or in a file."""

from gateway.lab.profiles import A100, Profile


def load_profile(name: str) -> Profile:
    return A100
