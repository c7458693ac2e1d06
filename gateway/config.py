"""The settings and their validation."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from gateway.errors import UsageError
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.types import BUILT_IN_CLASSES, Role, Slo, Tuning

MAX_FILE_BYTES = 2**20
_UNITS = {"ms": 0.001, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_DURATION = re.compile(rf"(\d{{1,9}}\.?\d{{0,9}}|\.\d{{1,9}})\s*({'|'.join(_UNITS)})")


def parse_duration(value: Any) -> float:
    """Seconds. A bare number is refused: 100 could be milliseconds or seconds."""
    match = _DURATION.fullmatch(str(value).strip().lower())
    if not match or not float(match[1]):
        raise ValueError("must be a time above zero with its unit, such as 1s or 100ms")
    return float(match[1]) * _UNITS[match[2]]


def _duration_or_off(value: Any) -> float:
    off = value is None or value is False or str(value).lower() in ("off", "none")
    return inf if off else parse_duration(value)


def parse_url(value: str) -> str:
    """A server's root URL. The scheme may be left out, and an OpenAI base URL's /v1 left in."""
    value = value.strip()
    url = urlsplit(value if "://" in value else f"http://{value}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("must be an http:// or https:// URL")
    if url.username or url.password:
        raise ValueError("must not hold a password; give it as the backend key")
    if url.query or url.fragment or not re.fullmatch(r"[!-~]+", url.netloc + url.path):
        raise ValueError("must be a plain URL, with no query and no spaces")
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v1')}"


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _policy(value: str) -> str:
    name = value.strip().lower().replace("_", "-")
    if name not in POLICIES:
        raise ValueError(f"must be one of {', '.join(POLICIES)}")
    return name


def _name(value: str) -> str:
    """Names go into URLs, Redis keys and metric labels."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}", value):
        raise ValueError("must be 1 to 128 ASCII letters, digits, or any of _ . : -")
    return value


def _key(value: Any) -> str:
    if not isinstance(value, str | int) or not re.fullmatch(r"[!-~]+", str(value).strip()):
        raise ValueError("must be printable ASCII with no spaces")
    return str(value).strip()


def _redis_url(value: SecretStr) -> SecretStr:
    url = urlsplit(value.get_secret_value())
    try:
        valid = url.scheme in ("redis", "rediss", "unix") and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("must be a redis://, rediss:// or unix:// URL")
    return value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _auto(value: Any) -> Any:
    return None if _lower(value) == "auto" else value


Duration = Annotated[float, BeforeValidator(parse_duration)]
DurationOrOff = Annotated[float, BeforeValidator(_duration_or_off)]
Key = Annotated[SecretStr, BeforeValidator(_key)]
Name = Annotated[str, AfterValidator(_name)]
Share = Annotated[Annotated[float, Field(ge=0, le=1)] | None, BeforeValidator(_auto)]
Count = Annotated[int, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        tidy = {tidy_key(key): value for key, value in values.items() if value is not None}
        for key in tidy.keys() - cls.model_fields.keys():
            close = get_close_matches(key, cls.model_fields, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise ValueError(f"unknown key {key!r:.60}{hint}")
        return tidy


class BackendSettings(Section):
    url: Annotated[str, AfterValidator(parse_url)]
    name: Name | None = None
    role: Annotated[Role | None, BeforeValidator(_lower)] = None
    chunk_size: Count | None = None
    max_sequences: Count = 256
    # The directions in which its connector may move KV.
    transfer: Annotated[Literal["both", "export", "import", "none"], BeforeValidator(_lower)] = (
        "both"
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @property
    def label(self) -> str:
        url = urlsplit(self.url)
        port = "" if url.port else ":443" if url.scheme == "https" else ":80"
        return self.name or url.netloc + port + url.path.replace("/", "-")


class ClassSettings(Section):
    ttft: DurationOrOff | None = None
    tpot: DurationOrOff | None = None
    stall: DurationOrOff | None = None
    shed: bool | None = None


class Sliders(Section):
    prefill_share: Share = None
    decode_share: Share = None
    transfer_cap_tokens: Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_auto)] = (
        None
    )

    @model_validator(mode="after")
    def _shares_add_up(self) -> Self:
        prefill, decode = self.prefill_share, self.decode_share
        if prefill is not None and decode is not None and abs(prefill + decode - 1) > 0.02:
            raise ValueError("prefill_share and decode_share must add up to 1")
        return self


class Timeouts(Section):
    connect: Duration = 5.0
    first_token: DurationOrOff = 600.0
    between_tokens: DurationOrOff = 120.0
    probe_interval: Duration = 1.0
    probe: Duration = 3.0
    keep_alive: DurationOrOff = 15.0
    request_body: Duration = 60.0
    slow_reader: Duration = 300.0
    client_idle: Duration = 650.0
    shutdown: Duration = 120.0


class Limits(Section):
    body_bytes: Count = 64 * 2**20
    event_bytes: Count = 64 * 2**20
    reader_buffer_bytes: Count = 2**20
    queue: Count = 10_000


class Settings(Section):
    version: Literal[1, "1"] = 1
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    policy: Annotated[str, AfterValidator(_policy)] = "taichi"
    backends: Annotated[list[BackendSettings], BeforeValidator(_listed)] = []
    classes: Annotated[
        dict[Annotated[Name, BeforeValidator(_lower)], ClassSettings], Field(max_length=64)
    ] = {}
    shed: bool = False
    sliders: Sliders = Sliders()
    max_wait: Duration = 30.0
    flow_decodes: bool = True
    tokenizer: Annotated[str, BeforeValidator(lambda v: "none" if v is False else v)] = "auto"
    redis: Annotated[SecretStr, AfterValidator(_redis_url)] | None = None
    fleet: Name = "default"
    api_keys: Annotated[list[Key], BeforeValidator(_listed)] = []
    backend_key: Key | None = None
    admin_key: Key | None = None
    request_log: Path | None = None
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _backends_differ(self) -> Self:
        seen: set[str] = set()
        for backend in self.backends:
            for value in (backend.url, backend.label):
                if value in seen:
                    raise ValueError(f"backends: {value} is listed twice")
                seen.add(value)
        return self

    def slo_classes(self) -> dict[str, Slo]:
        classes = {name: replace(slo, shed=self.shed) for name, slo in BUILT_IN_CLASSES.items()}
        for name, given in self.classes.items():
            base = classes.get(name, Slo(name, shed=self.shed))
            chosen = given.ttft is not None or given.tpot is not None
            changes = {key: value for key, value in given if value is not None}
            classes[name] = replace(base, chosen=chosen, **changes)
        return classes

    def tuning(self) -> Tuning:
        return Tuning(**dict(self.sliders), max_wait=self.max_wait, flow_decodes=self.flow_decodes)


Model = TypeVar("Model", bound=BaseModel)


def tidy_key(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def validate(model: type[Model], values: Any) -> Model:
    """Raises one line that names the key. It never quotes a value, which could be a secret."""
    try:
        return model.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
        message = error["msg"].removeprefix("Value error, ")
        raise UsageError(f"{key}: {message}" if key else message) from None


def load_settings(path: Path | None, overrides: Mapping[str, Any]) -> Settings:
    values = read_yaml(path) if path else {}
    if path and str(values.get("version")) != "1":
        raise UsageError(f"{path}: version: must be 1")
    return validate(Settings, _merge(values, overrides))


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML lets a repeated key silently replace the first."""
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if tidy_key(key.value) in seen:
                    problem = f"{key.value!r:.60} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(tidy_key(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 0123 as octal and 1:30 as 90, which would change a key. Pydantic reads the text.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over the limit of 1 MiB")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        values = yaml.load(text.expandtabs(2), _Loader)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise UsageError(f"{path} is not a YAML file") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold keys and values, starting with version: 1")
    return {tidy_key(key): value for key, value in values.items()}


def _merge(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, value in overrides.items():
        below = merged.pop(next((k for k in merged if tidy_key(k) == key), key), None)
        both = isinstance(value, dict) and isinstance(below, dict)
        merged[key] = _merge(below, value) if both else value
    return merged
