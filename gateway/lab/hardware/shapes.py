"""Finds a model's config.json, and reads its values with a record of which were read."""

import json
import re
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from gateway.config.reading import read_text
from gateway.errors import UsageError

Shape = dict[str, Any]

# The newer shapes are from configs in ai-dynamo/aiconfigurator, and gpt-oss's from Transformers'
# defaults and vLLM's recipe. Qwen3's mixtures have the language model of their VL editions, and
# Qwen3.8-27B has Qwen3.6-27B's shape. Qwen2.5 and Qwen3 assume a context of 131,072 tokens.
MODELS: dict[str, Shape] = json.loads(files(__package__).joinpath("models.json").read_bytes())

# A list of unquantised modules can name every expert of every layer.
_MOST_BYTES = 16 * 2**20
_LARGEST = 10**8
_MOST_NAMED = 20
_PLURALS = {str: "text", int: "whole numbers", dict: "objects"}
# Where ModelOpt keeps what others put under `quantization_config`.
_QUANTISATION_FILE = "hf_quant_config.json"
_LANGUAGE_MODEL = ("text_config", "llm_config", "language_config")

WEIGHTS: dict[str, Shape] = {
    "bf16": {},
    "fp8": {"quant_method": "fp8"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "int4": {"quant_method": "awq", "bits": 4, "group_size": 128},
}


def find_shape(model: str, weights: str | None = None) -> Shape:
    """A config.json or its folder, a known model, or a name on the Hub.

    `weights` is one of `WEIGHTS`, and replaces what the config says. A known name may end in one.
    """
    try:
        shape = _from_path(model) or _known(model) or _from_hub(model)
    except (OSError, ValueError):
        shape = None
    if shape is None:
        known = ", ".join(MODELS)
        raise UsageError(f"model {model!r:.80} is not a config.json, nor one of {known}")
    return shape | {"quantization_config": WEIGHTS[weights]} if weights else shape


def _from_path(model: str) -> Shape | None:
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    if not path.exists():
        return None
    beside = path.with_name(_QUANTISATION_FILE)
    return _read(path, beside if beside.exists() else None)


def _known(model: str) -> Shape | None:
    owner, _, name = model.strip().lower().rpartition("/")
    name = re.sub(r"-(instruct|it)\b", "", name)
    base, _, weights = name.rpartition("-")
    # Someone's quantised copy has its own list of unquantised modules, so the Hub is asked.
    if not owner and base in MODELS and weights in WEIGHTS:
        return MODELS[base] | {"quantization_config": WEIGHTS[weights]}
    return MODELS.get(name)


def _from_hub(model: str) -> Shape | None:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) or model.endswith(".json"):
        return None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path, beside = Path(hf_hub_download(model, "config.json")), None
        with suppress(EntryNotFoundError):
            beside = Path(hf_hub_download(model, _QUANTISATION_FILE))
    except Exception as error:  # The Hub's client has many kinds.
        raise UsageError(
            f"model {model!r:.80} is not one of {', '.join(MODELS)}, "
            f"and its config.json cannot be read from the Hub ({type(error).__name__})"
        ) from None
    return _read(path, beside)


def _read(path: Path, quantisation: Path | None) -> Shape:
    shape = _read_json(path)
    for section in _LANGUAGE_MODEL:
        if isinstance(text := shape.pop(section, None), dict):
            shape |= {key: value for key, value in text.items() if value is not None}
    if quantisation and not shape.get("quantization_config"):
        shape["quantization_config"] = {"quant_method": "modelopt"} | _read_json(quantisation)
    return shape


def _read_json(path: Path) -> Shape:
    try:
        values = json.loads(read_text(path, _MOST_BYTES))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path} is nested too deeply, or has too long a number") from None
    if not isinstance(values, dict) or not values:
        raise UsageError(f"{path} must hold a JSON object with a model's sizes")
    return values


class Config:
    """Where several keys are given, they are the names that models use for one thing."""

    def __init__(self, values: Shape, where: str = "") -> None:
        self.values, self._where = values, where
        self._read: set[str] = set()

    def size(self, *keys: str, default: int | None = None, most: int = _LARGEST) -> int:
        """Configs write 0 and null for what a model lacks."""
        self._read.update(keys)
        for key in keys:
            if (value := self.values.get(key)) in (None, 0):
                continue
            if type(value) not in (int, float) or not 0 < value <= most or value % 1:
                raise self.error(key, f"must be a whole number up to {most:,}, not {value!r:.40}")
            return int(value)
        if default is None:
            kind = self.values.get("model_type")
            layout = f"; if the file is whole, type {kind!r:.40} cannot be sized" if kind else ""
            raise self.error(keys[0], f"is missing{layout}")
        return default

    def ratio(self, key: str) -> float:
        self._read.add(key)
        if type(value := self.values.get(key) or 0) not in (int, float) or not 0 <= value <= 1000:
            raise self.error(key, f"must be a number up to 1,000, not {value!r:.40}")
        return float(value)

    def skip(self, *keys: str) -> None:
        """For keys that only repeat what others say."""
        self._read.update(keys)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._typed(key, bool, "true or false", default))

    def text(self, key: str) -> str:
        return str(self._typed(key, str, "text", ""))

    def items(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        items: list[Any] = self._typed(key, list, "a list", [])
        if not all(isinstance(item, kind) for item in items):
            raise self.error(key, f"must hold only {_PLURALS[kind]}")
        if length and 0 < len(items) < length:
            raise self.error(key, f"has {len(items)} entries for {length} layers")
        return items[:length]

    def section(self, key: str) -> "Config":
        return Config(self._typed(key, dict, "an object", {}), f"{self._where}{key:.60}.")

    def unread(self) -> list[str]:
        """Keys that say something, and that nothing has asked for."""
        return [key for key, value in self.values.items() if value and key not in self._read]

    def error(self, key: str, problem: str) -> UsageError:
        return UsageError(f"the model's config.json: {self._where}{key:.60} {problem}")

    def _typed(self, key: str, kind: type, what: str, default: Any) -> Any:
        self._read.add(key)
        if (value := self.values.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise self.error(key, f"must be {what}, not {value!r:.40}")
        return value


def named(names: list[str]) -> str:
    """A config's words, made fit for one line of a terminal."""
    shown = [ascii(name)[1:-1][:90] for name in dict.fromkeys(names)]
    more = f" and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    return ", ".join(shown[:_MOST_NAMED]) + more
