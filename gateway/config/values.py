"""The kinds of value that settings have, and the one-line errors for wrong ones."""

import hashlib
import re
from difflib import get_close_matches
from ipaddress import ip_address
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
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from gateway.errors import UsageError

_UNITS = {"ms": 0.001, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86_400.0}
_DURATION = re.compile(rf"(\d{{1,9}}\.?\d{{0,9}}|\.\d{{1,9}})\s*({'|'.join(_UNITS)})")
_MULTIPLE = re.compile(r"(\d{1,6}(?:\.\d{1,2})?)\s*x")


class SettingError(UsageError):
    """One setting is wrong. Whoever knows the flag or variable that gave it can name that."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key, self.problem = key, problem


def parse_duration(value: Any) -> float:
    """Seconds. A bare number is refused: 100 could be milliseconds or seconds."""
    match = _DURATION.fullmatch(str(value).strip().lower())
    if not match or not float(match[1]):
        raise ValueError("must be a time above zero with its unit, such as 1s or 100ms")
    if match[2] == "ms" and re.fullmatch(r"[1-9]\d{0,2}\.\d00", match[1]):
        either_way = f"{match[1].replace('.', '')}ms, or {float(match[1]):g}ms"
        raise ValueError(f"{match[0]} could have decimals or thousands; write {either_way}")
    return float(match[1]) * _UNITS[match[2]]


def _duration_or_off(value: Any) -> float:
    off = value is None or value is False or str(value).lower() in ("off", "none")
    return inf if off else parse_duration(value)


def _duration_or(value: Any, others: str) -> float:
    """An error also names the `others` that it could have been."""
    try:
        return _duration_or_off(value)
    except ValueError as error:
        if "thousands" in str(error):
            raise
        raise ValueError(f"{error}, or {others}") from None


def _slo_time(value: Any) -> float | str:
    return "auto" if lower(value) == "auto" else _duration_or(value, "auto or off")


def _longest_wait(value: Any) -> tuple[float, bool]:
    """A number, and whether it is a multiple rather than seconds."""
    if (match := _MULTIPLE.fullmatch(str(value).strip().lower())) and float(match[1]):
        return float(match[1]), True
    return _duration_or(value, "a multiple of the TTFT SLO such as 3x, or off"), False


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


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def listed(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"[,;]", value):
        raise ValueError('has a comma or a semicolon; write [a, b] for two, or ["a,b"] for one')
    return value if isinstance(value, list) else [value]


def _auto(value: Any) -> Any:
    return None if lower(value) == "auto" else value


def _name(value: str) -> str:
    """Names go into URLs, Redis keys and metric labels."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}", value):
        raise ValueError("must be 1 to 128 ASCII letters, digits, or any of _ . : -")
    return value


def whole(value: Any) -> Any:
    """Much of the world writes 2000 as 2.000."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text := value.strip()):
        digits = re.sub(r"\D", "", text)
        other = f", or {text[:-4]}" if re.fullmatch(r"\d+[.,]000", text) else ""
        raise ValueError(f"{text:.40} could have decimals or thousands; write {digits:.40}{other}")
    if isinstance(value, bool):
        raise ValueError("must be a whole number")
    return value


def _file(value: Path) -> Path:
    if "\0" in str(value):
        raise ValueError("must not hold a NUL character")
    return value


def hash_key(key: bytes) -> str:
    return f"sha256:{hashlib.sha256(key).hexdigest()}"


def either(*schemas: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(schemas)})


_TIME = {"type": "string", "pattern": rf"^{_DURATION.pattern}$"}
_AUTO = {"const": "auto"}
_OFF = {"enum": ["off", "none", False]}

Duration = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema(_TIME)]
DurationOrOff = Annotated[float, BeforeValidator(_duration_or_off), either(_TIME, _OFF)]
SloTime = Annotated[float | str, BeforeValidator(_slo_time), either(_TIME, _OFF, _AUTO)]
LongestWait = Annotated[
    tuple[float, bool],
    BeforeValidator(_longest_wait),
    either(_TIME, _OFF, {"type": "string", "pattern": rf"^{_MULTIPLE.pattern}$"}),
]
DurationOrZero = Annotated[DurationOrOff, AfterValidator(lambda v: 0.0 if v == inf else v)]
Texts = Annotated[list[str], BeforeValidator(listed)]
File = Annotated[Path, AfterValidator(_file)]
Url = Annotated[str, AfterValidator(parse_url)]
Name = Annotated[str, AfterValidator(_name)]
LowerName = Annotated[Name, BeforeValidator(lower)]
Count = Annotated[int, Field(gt=0, le=10**15), BeforeValidator(whole)]
ShareOrAuto = Annotated[
    Annotated[float, Field(ge=0, le=1)] | None,
    BeforeValidator(_auto),
    either({"type": "number", "minimum": 0, "maximum": 1}, _AUTO),
]
CountOrAuto = Annotated[
    Annotated[int, Field(ge=0), BeforeValidator(whole)] | None,
    BeforeValidator(_auto),
    either({"type": "integer", "minimum": 0}, _AUTO),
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


def as_written(values: Any) -> dict[str, Any]:
    """A section with its empty keys still in it."""
    return {tidy_key(k): v for k, v in values.items()} if isinstance(values, dict) else {}


def validate(model: type[Model], values: Any) -> Model:
    """Raises one line that names the key. It never quotes a value, which could be a secret."""
    try:
        return model.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
        message = error["msg"].removeprefix("Value error, ")
        raise SettingError(key, message) from None
