"""The settings and their validation."""

from gateway.config.files import load_settings
from gateway.config.settings import BackendSettings, Settings
from gateway.config.values import validate

__all__ = ["BackendSettings", "Settings", "load_settings", "validate"]
