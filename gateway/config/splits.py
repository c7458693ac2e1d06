"""The settings of `splits`: names that are shared between models by weight."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from gateway.config.values import Section, either

MOST_WEIGHT = 10**6


def _weight(value: Any) -> Any:
    if isinstance(value, bool) or value is None:
        raise ValueError("must be a weight, such as 10 or 0")
    return value.strip().removesuffix("%") if isinstance(value, str) else value


def _has_weight(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("needs a model with a weight above 0")
    return weights


def _model_name(name: str) -> str:
    if not 0 < len(name) <= 512 or name.endswith("*"):
        raise ValueError("must be a name of 1 to 512 characters, with no * at its end")
    return name


_Name = Annotated[str, AfterValidator(_model_name)]
_Weight = Annotated[
    float,
    Field(ge=0, le=MOST_WEIGHT),
    BeforeValidator(_weight),
    either({"type": "number", "minimum": 0}, {"type": "string", "pattern": r"^[0-9.]+ ?%$"}),
]
_Split = Annotated[dict[_Name, _Weight], Field(max_length=16), AfterValidator(_has_weight)]
Splits = Annotated[dict[_Name, _Split], Field(max_length=1024)]


def check_splits(splits: Splits, models: Mapping[str, Section], aliases: Mapping[str, str]) -> None:
    """`aliases` gives each alias's model. A split may have the name of one of its own models."""
    for name, weights in splits.items():
        if name in aliases:
            raise ValueError(f"splits.{name}: is also an alias of {aliases[name]}; remove that")
        for member in weights.keys() - {name}:
            if aliases.get(member, member) in splits:
                raise ValueError(f"splits.{name}.{member}: must be a model, not a split")
        own = models[name].model_fields_set - {"aliases"} if name in models else set()
        if own and name not in weights:
            raise ValueError(f"models.{name}.{min(own)}: {name} is a split; set it for its models")
