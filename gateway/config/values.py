"""The kinds of value that settings have, and the one-line errors for wrong ones."""

import hashlib
import os
import re
from difflib import get_close_matches
from math import inf
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from gateway.errors import UsageError

MAX_SECRET_BYTES = 8192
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


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _auto(value: Any) -> Any:
    return None if lower(value) == "auto" else value


def _name(value: str) -> str:
    """Names go into URLs, Redis keys and metric labels."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}", value):
        raise ValueError("must be 1 to 128 ASCII letters, digits, or any of _ . : -")
    return value


def _secret(value: Any) -> Any:
    """The value itself, `{file: PATH}` or `{env: NAME}`."""
    if not isinstance(value, dict):
        return value
    source = {tidy_key(key): str(where) for key, where in value.items()}
    if source.keys() == {"env"}:
        if not os.environ.get(source["env"]):
            raise ValueError(f"the variable {source['env']:.100} is not set")
        return os.environ[source["env"]].strip()
    if source.keys() != {"file"}:
        raise ValueError("must be text, {file: PATH} or {env: NAME}")
    try:
        with Path(source["file"]).open("rb") as file:
            data = file.read(MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {source['file']:.200}: {error.strerror}") from None
    if len(data) > MAX_SECRET_BYTES:
        raise ValueError(f"{source['file']:.200} is over {MAX_SECRET_BYTES} bytes")
    return data.decode("utf-8-sig", errors="replace").strip()


def _key(value: Any) -> str:
    value = _secret(value)
    if not isinstance(value, str | int) or not re.fullmatch(r"[!-~]+", str(value).strip()):
        raise ValueError("must be printable ASCII with no spaces")
    return str(value).strip()


def hash_key(key: bytes) -> str:
    return f"sha256:{hashlib.sha256(key).hexdigest()}"


def _hashed_key(value: Any) -> str:
    """A key that we only check is kept as its hash, whether or not it was given as one."""
    key = _key(value)
    if not key.lower().startswith("sha256:"):
        return hash_key(key.encode())
    if not re.fullmatch(r"[0-9a-fA-F]{64}", key[7:]):
        raise ValueError("must have 64 hex digits after sha256:")
    return key.lower()


def _redis_url(value: Any) -> str:
    text = str(_secret(value)).strip()
    try:
        url = urlsplit(text)
        sentinel = url.scheme in ("redis+sentinel", "rediss+sentinel") and url.path.strip("/")
        valid = sentinel or (url.scheme in ("redis", "rediss", "unix") and url.port != 0)
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(
            "must be a redis://, rediss:// or unix:// URL, or redis+sentinel://HOST,HOST/NAME"
        )
    return text


def _either(*schemas: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(schemas)})


_TIME = {"type": "string", "pattern": rf"^{_DURATION.pattern}$"}
_AUTO = {"const": "auto"}
_SECRET = _either(
    {"type": "string"},
    {"type": "object", "required": ["file"], "properties": {"file": {"type": "string"}}},
    {"type": "object", "required": ["env"], "properties": {"env": {"type": "string"}}},
)

Duration = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema(_TIME)]
DurationOrOff = Annotated[
    float, BeforeValidator(_duration_or_off), _either(_TIME, {"enum": ["off", "none", False]})
]
Key = Annotated[SecretStr, BeforeValidator(_key), _SECRET]
HashedKey = Annotated[SecretStr, BeforeValidator(_hashed_key), _SECRET]
RedisUrl = Annotated[SecretStr, BeforeValidator(_redis_url), _SECRET]
Url = Annotated[str, AfterValidator(parse_url)]
Name = Annotated[str, AfterValidator(_name)]
LowerName = Annotated[Name, BeforeValidator(lower)]
Count = Annotated[int, Field(gt=0, le=10**15)]
ShareOrAuto = Annotated[
    Annotated[float, Field(ge=0, le=1)] | None,
    BeforeValidator(_auto),
    _either({"type": "number", "minimum": 0, "maximum": 1}, _AUTO),
]
CountOrAuto = Annotated[
    Annotated[int, Field(ge=0)] | None,
    BeforeValidator(_auto),
    _either({"type": "integer", "minimum": 0}, _AUTO),
]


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
