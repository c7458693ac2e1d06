"""The settings that flags and TAICHI_* variables give, and which of them gave each."""

import argparse
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gateway.config.reading import read_text
from gateway.config.values import SettingError
from gateway.errors import UsageError

_ROLES = {"prefill": "prefill", "decode": "decode", "backend": None}
_SECRETS = ("api_key", "backend_key", "admin_key", "metrics_key", "redis")
_PLAIN = """
    host port workers policy shed redis no_auth backend_key admin_key metrics_key tokenizer
    request_log
""".split()
_MAY_GIVE_KEYS = ("TAICHI_API_KEY", "TAICHI_API_KEY_FILE", "TAICHI_CONFIG")
# Each flag that has one value, and its key in the file.
_KEYS = {name: name for name in _PLAIN} | {
    "backends_file": "discovery.file",
    "batch_store": "batches.store",
    "ttft_slo": "classes.chat.ttft",
    "tpot_slo": "classes.chat.tpot",
}


class _Given(NamedTuple):
    source: str
    value: Any
    is_secret: bool

    def __str__(self) -> str:
        # A URL's user part or query could hold a key.
        if self.is_secret or re.search(r"[@?]", str(self.value)):
            return self.source
        return f"{self.source}{' ' if self.source.startswith('-') else '='}{self.value!r:.200}"


class Overrides:
    def __init__(self, arguments: argparse.Namespace, environment: Mapping[str, str]) -> None:
        self._arguments, self._environment = arguments, environment
        self.values: dict[str, Any] = {}
        self._by_key: dict[str, _Given] = {}
        for name, key in _KEYS.items():
            for given in self._flags(name) or self._variable(name):
                if name == "backends_file" and not given.value:
                    continue
                self._set(key, given.value)
                self._by_key[key] = given
        self._set_backends()
        dns = _split(self._flags("dns") or self._variable("dns"))
        self._set_list("discovery.dns", dns, [given.value for given in dns])
        self._set_keys()

    @property
    def config_file(self) -> Path | None:
        for given in self._flags("config") or self._variable("config"):
            # Going on without it would drop its keys.
            if not given.value:
                raise UsageError("--config: is empty; name a file, or leave the flag out")
            if not os.path.exists(given.value):
                raise UsageError(f"{given}: cannot read it; there is no such file")
            return Path(given.value)
        return None

    def require_no_lost_keys(self) -> None:
        """For a gateway with no keys. A variable is empty when the secret behind it was not set."""
        for variable in _MAY_GIVE_KEYS:
            if not self._environment.get(variable, "unset").strip():
                raise UsageError(
                    f"{variable}: is empty, so anyone would be served; give it a value, or unset it"
                )

    def named(self, error: SettingError) -> UsageError:
        for key, given in self._by_key.items():
            if f"{error.key}.".startswith(f"{key}."):
                hint = ""
                if key == "port" and str(given.value).startswith("tcp://"):
                    hint = "; a Kubernetes Service sets it, unless enableServiceLinks is false"
                return UsageError(f"{given}: {error.problem}{hint}")
        return error

    def _set_backends(self) -> None:
        # The fleet comes whole from one place: a flag must not add to the environment's backends.
        source = self._flags if any(map(self._flags, _ROLES)) else self._variable
        listed = [(given, role) for name, role in _ROLES.items() for given in _split(source(name))]
        entries = [{"url": given.value, "role": role} for given, role in listed]
        self._set_list("backends", [given for given, _ in listed], entries)

    def _set_keys(self) -> None:
        keys = self._flags("api_key")
        if any("," in given.value for given in keys):
            raise UsageError(
                "--api-key: has a comma; repeat the flag for several keys, "
                "or give a key that has one as sha256:HASH"
            )
        if not keys and (variable := self._variable("api_key")) and not (keys := _split(variable)):
            raise UsageError(f"{variable[0]}: holds no key")
        self._set_list("api_keys", keys, [given.value for given in keys])

    def _set_list(self, key: str, sources: list[_Given], values: list[Any]) -> None:
        if values:
            self._set(key, values)
            self._by_key |= {f"{key}.{index}": given for index, given in enumerate(sources)}

    def _set(self, key: str, value: Any) -> None:
        *sections, last = key.split(".")
        section = self.values
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = value

    def _flags(self, name: str) -> list[_Given]:
        given = getattr(self._arguments, name)
        values = given if isinstance(given, list) else [] if given is None else [given]
        return [_Given(f"--{name.replace('_', '-')}", each, name in _SECRETS) for each in values]

    def _variable(self, name: str) -> list[_Given]:
        """An empty one is not set: that is how Compose passes on one that nobody has set."""
        variable = f"TAICHI_{name.upper()}"
        if value := self._environment.get(variable, "").strip():
            return [_Given(variable, value, name in _SECRETS)]
        if name in _SECRETS and (path := self._environment.get(f"{variable}_FILE")):
            source = f"{variable}_FILE={path!r:.200}"
            return [_Given(source, _read_secret(source, Path(path)), is_secret=True)]
        return []


def _split(several: list[_Given]) -> list[_Given]:
    return [
        given._replace(value=part)
        for given in several
        for part in given.value.replace(",", " ").split()
    ]


def _read_secret(source: str, path: Path) -> str:
    try:
        text = read_text(path)
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None
    # A comment's words must not become keys, and an empty file must not mean that none is needed.
    if not (secret := re.sub(r"(?m)(^|[ \t])#+([ \t].*|\r)?$", "", text).strip()):
        raise UsageError(f"{source}: the file is empty")
    return secret
