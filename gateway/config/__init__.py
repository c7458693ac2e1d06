"""The settings and their validation."""

from gateway.config.files import load_settings, read_yaml
from gateway.config.settings import BackendSettings, Settings
from gateway.config.values import Section, parse_duration, parse_url, tidy_key, validate

__all__ = [
    "BackendSettings",
    "Section",
    "Settings",
    "load_settings",
    "parse_duration",
    "parse_url",
    "read_yaml",
    "tidy_key",
    "validate",
]
