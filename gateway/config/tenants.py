"""The settings of tenants and of their keys."""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    SecretStr,
    Tag,
    model_validator,
)

from gateway.config.secrets import HashedKey
from gateway.config.values import (
    Count,
    Duration,
    LowerName,
    Name,
    Section,
    Texts,
    as_written,
    hash_key,
    listed,
)


class Allowance(Section):
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    streams: Count | None = None


class KeySettings(Allowance):
    key: HashedKey
    name: Name | None = None
    revoked: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_whole(cls, values: Any) -> Any:
        given = as_written(values)
        if "key" not in given:
            raise ValueError("has no key; write {name: NAME, key: KEY}, or key: {env: VARIABLE}")
        if given.get("revoked", ()) is None:
            raise ValueError("revoked is empty; write true or false")
        return values

    @model_validator(mode="after")
    def _name_is_no_secret(self) -> Self:
        name = self.name or ""
        if name.lower().startswith("sha256:") or hash_key(name.encode()) == self.hash:
            raise ValueError("name goes into logs and metrics, so it must not be a key or a hash")
        return self

    @property
    def hash(self) -> str:
        return self.key.get_secret_value()


def _form(value: Any) -> str:
    # An error's path leaves out what is in brackets.
    return "[bare]" if as_written(value).keys() <= {"file", "env"} else "[full]"


ClientKey = Annotated[
    Annotated[HashedKey, Tag("[bare]")] | Annotated[KeySettings, Tag("[full]")],
    Discriminator(_form),
]


def in_full(key: SecretStr | KeySettings) -> KeySettings:
    return key if isinstance(key, KeySettings) else KeySettings.model_construct(key=key)


def _told_apart(keys: list[SecretStr | KeySettings]) -> list[SecretStr | KeySettings]:
    by_hash: dict[str, KeySettings] = {}
    by_name: dict[str, KeySettings] = {}
    for key in map(in_full, keys):
        if by_hash.setdefault(key.hash, key) != key:
            raise ValueError("one key is listed twice, with different settings")
        if key.name and by_name.setdefault(key.name, key) != key:
            raise ValueError("two keys have the same name")
    return keys


Keys = Annotated[list[ClientKey], BeforeValidator(listed), AfterValidator(_told_apart)]


def _not_on_or_off(value: Any) -> Any:
    """As a weight, `off` would be 0, and so make cached tokens free."""
    if isinstance(value, bool):
        raise ValueError("must be a number from 0 to 1; at 1, cached tokens count in full")
    return value


class Tightest(Section):
    ttft: Duration = 0.0
    tpot: Duration = 0.0


class TenantSettings(Allowance):
    keys: Annotated[Keys, Field(min_length=1)]
    models: Texts | None = None
    classes: Annotated[list[LowerName], BeforeValidator(listed), Field(min_length=1)] | None = None
    default_class: LowerName | None = None
    tightest: Tightest = Tightest()
    # For each of its keys, unless the key has its own.
    per_key: Allowance = Allowance()
    # What a cached token of a prompt counts for, against `tokens_per_minute`.
    cached_token_weight: Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_on_or_off)] = 1.0
    weight: Annotated[float, Field(ge=0.001, le=1e6)] = 1.0
    # Tenants that give the same name share a prefix cache.
    cache: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _empty_is_not_all(cls, values: Any) -> Any:
        if as_written(values).get("models", ()) is None:
            raise ValueError("models is empty; write [] to allow none, or remove it to allow all")
        if as_written(values).get("classes", ()) is None:
            raise ValueError("classes is empty; list a class, or remove it to allow all")
        return values

    @property
    def usual_class(self) -> str:
        """That of a request which names none."""
        allowed = self.classes or ["chat"]
        return self.default_class or ("chat" if "chat" in allowed else allowed[0])
