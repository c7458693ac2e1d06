"""Reads a `quantization_config`: which format each module's weights have, and the KV's."""

import re
from dataclasses import dataclass
from fnmatch import translate

from gateway.errors import UsageError
from gateway.lab.hardware.shapes import Config


@dataclass(frozen=True)
class Format:
    name: str
    # For a weight, with its share of the scales.
    bits: float
    # A GPU that multiplies floats this narrow uses the weights as they are. 0 if none does.
    needs: int


PLAIN = Format("16 bits", 16, 16)
FP8 = Format("FP8", 8, 8)
MXFP4 = Format("MXFP4", 4.25, 4)
NVFP4 = Format("NVFP4", 4.5, 4)
_ALGORITHMS = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": FP8,
    "MXFP8": Format("MXFP8", 8.25, 8),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": Format("NVFP4", 4.5, 0),
}
_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_MOST_GROUPS, _MOST_PATTERNS, _MOST_REPEATS = 32, 2000, 4

# Families name the same module differently. These lead to the names that `Model` uses.
_SPELLINGS = {
    r"(model\\?\.)?language_model\\?\.(model\\?\.)?|backbone\\?\.": "model.",
    r"^model\.lm_head": "lm_head",
    r"routed_expert_down_proj": "fc1_latent_proj",
    r"routed_expert_up_proj": "fc2_latent_proj",
    r"block_sparse_moe|feed_forward|mixer(?=\\?\.(experts|shared|up|down|fc))": "mlp",
    r"mixer(?=\\?\.[qkvo]_proj)": "self_attn",
    r"mixer(?=\\?\.(in|out)_proj)": "mamba",
    r"shared_expert\b|shared_mlp": "shared_experts",
    r"experts\.\d+": "experts.0",
    r"\bw1\b": "gate_proj",
    r"\bw2\b": "down_proj",
    r"\bw3\b": "up_proj",
    r"in_proj_qkvz": "in_proj_qkv",
}
# Modules that are too small to count, or that are taken to be in 16 bits anyway.
_UNCOUNTED = re.compile(
    r"norm|gate\b|router|bias|embed|conv|vis|audio|projector|mtp|eh_proj|index|A_log"
    r"|in_proj_\[?[ab]"
)


class _Modules:
    """A list of modules by name, wildcard or `re:` pattern. Naming one names all within it."""

    def __init__(self, entries: list[str], unknown: list[str]) -> None:
        self._names: dict[str, str] = {}
        self._patterns: dict[re.Pattern[str], str] = {}
        self._matched: set[str] = set()
        for entry in dict.fromkeys(re.sub(r"experts\.\d+", "experts.0", e) for e in entries):
            text = entry
            for theirs, ours in _SPELLINGS.items():
                text = re.sub(theirs, ours, text)
            if not text.startswith("re:") and "*" not in text:
                self._names[text] = entry
            elif len(self._patterns) == _MOST_PATTERNS:
                raise UsageError(f"the model's config.json has over {_MOST_PATTERNS:,} patterns")
            elif pattern := _compile(text):
                self._patterns[pattern] = entry
            else:
                unknown.append(f"module pattern {entry}")

    def has(self, module: str) -> bool:
        parts = module.split(".")
        ends = range(1, len(parts) + 1)
        runs = {".".join(parts[start:end]) for end in ends for start in range(end)}
        found = [self._names[run] for run in runs & self._names.keys()]
        found += [entry for pattern, entry in self._patterns.items() if pattern.match(module)]
        self._matched.update(found)
        return bool(found)

    def unmatched(self, layers: int) -> list[str]:
        """Layers past the last are for drafting, and are not loaded."""
        return [
            entry
            for entry in (*self._names.values(), *self._patterns.values())
            if entry not in self._matched
            and not _UNCOUNTED.search(entry)
            and not any(int(n) >= layers for n in re.findall(r"layers\.(\d{1,6})", entry))
        ]


def _compile(text: str) -> re.Pattern[str] | None:
    if len(text) > 500:
        return None
    if not text.startswith("re:"):
        return re.compile(f"{translate(text)}|{translate(text + '.*')}")
    # Many repeats, or a repeated group, can take hours to match.
    if len(re.findall(r"[*+{]", text)) > _MOST_REPEATS or re.search(r"\)[*+{]", text):
        return None
    try:
        return re.compile(text.removeprefix("re:"))
    except (re.error, OverflowError):
        return None


class Quantisation:
    def __init__(self, config: Config, unknown: list[str]) -> None:
        """What is not understood is added to `unknown`, and taken to be in 16 bits."""
        if config.values.get("quantization"):
            config = Config(config.values | config.section("quantization").values)
        self._config, self._unknown = config, unknown
        self._default, self._listed = PLAIN, list[tuple[_Modules, Format]]()
        ignored = [entry for key in _IGNORE_KEYS for entry in config.items(key, str)]
        for rule in config.section("dynamic").values:
            if rule.startswith("-:"):
                ignored.append(f"re:{rule[2:]}")
            else:
                unknown.append(f"quantisation rule {rule}")
        self._ignored = _Modules(ignored, unknown)
        if config.values:
            self._read_formats(config.text("quant_method").lower())
        self.fp8_kv = self._has_fp8_kv()

    def format_of(self, module: str) -> Format:
        # Every list is asked, so that each knows which of its entries matched.
        listed = [form for modules, form in self._listed if modules.has(module)]
        if self._ignored.has(module):
            return PLAIN
        # The output head and the routers are quantised only where they are named.
        return next(iter(listed), PLAIN if module.endswith(("head", ".gate")) else self._default)

    @property
    def narrows(self) -> bool:
        """Whether it gives any module fewer than 16 bits."""
        return any(form.bits < 16 for form in (self._default, *(f for _, f in self._listed)))

    def unmatched(self, layers: int) -> list[str]:
        lists = [self._ignored, *(modules for modules, _ in self._listed)]
        return [f"module {entry}" for modules in lists for entry in modules.unmatched(layers)]

    def _read_formats(self, method: str) -> None:
        config = self._config
        if method in ("fp8", "fbgemm_fp8"):
            self._default = FP8
        elif method == "mxfp4":
            self._listed.append((_Modules(["experts"], self._unknown), MXFP4))
        elif method in ("awq", "gptq", "auto-round"):
            self._default = _integers(config, config.size("bits", "w_bit", most=16), zeros=True)
        elif config.values.get("quantized_layers"):
            self._read_layers(config.section("quantized_layers"))
        elif config.values.get("config_groups"):
            self._read_groups(config.section("config_groups"))
        elif algorithm := config.text("quant_algo"):
            self._default = self._by_algorithm(algorithm)
        elif not config.values.get("kv_cache_scheme"):
            self._unknown.append(f"quantisation {method or 'with no method'} (taken as 16 bits)")

    def _read_layers(self, layers: Config) -> None:
        by_format: dict[Format, list[str]] = {}
        for module in layers.values:
            form = self._by_algorithm(layers.section(module).text("quant_algo"))
            by_format.setdefault(form, []).append(module)
        self._listed += [(_Modules(names, self._unknown), f) for f, names in by_format.items()]

    def _read_groups(self, groups: Config) -> None:
        if len(groups.values) > _MOST_GROUPS:
            raise self._config.error("config_groups", f"has over {_MOST_GROUPS} groups")
        for name in groups.values:
            group = groups.section(name)
            weights, inputs = group.section("weights"), group.section("input_activations")
            bits = weights.size("num_bits", default=16, most=16)
            if weights.text("type") != "float":
                form = _integers(weights, bits, zeros=not weights.flag("symmetric", True))
            elif bits == 4:
                form = MXFP4 if weights.values.get("group_size") == 32 else NVFP4
            else:
                form = FP8 if bits == 8 else PLAIN
            if form.bits < 16 and not inputs.values:
                form = Format(form.name, form.bits, 0)
            # ModelOpt may leave the targets out.
            targets = group.items("targets", str) or ["Linear"]
            if "Linear" in targets:
                self._default = form
            self._listed.append(
                (_Modules([t for t in targets if t != "Linear"], self._unknown), form)
            )

    def _by_algorithm(self, algorithm: str) -> Format:
        if algorithm.upper() not in _ALGORITHMS:
            self._unknown.append(f"quantisation {algorithm} (taken as 16 bits)")
        return _ALGORITHMS.get(algorithm.upper(), PLAIN)

    def _has_fp8_kv(self) -> bool:
        values = self._config.values
        if not (scheme := values.get("kv_cache_scheme") or values.get("kv_cache_quant_algo")):
            return False
        if isinstance(scheme, dict):
            scheme = f"{'fp' if scheme.get('type') == 'float' else 'int'}{scheme.get('num_bits')}"
        if str(scheme).lower() != "fp8":
            self._unknown.append(f"KV format {scheme} (taken as 16 bits)")
        return str(scheme).lower() == "fp8"


def _integers(config: Config, bits: int, zeros: bool) -> Format:
    """Each group of weights has a scale in 16 bits, and perhaps a zero point."""
    if bits == 16:
        return PLAIN
    whole_rows = config.values.get("group_size") == -1
    group = 0 if whole_rows else config.size("group_size", "q_group_size", default=0)
    return Format(f"INT{bits}", bits + ((16 + bits * zeros) / group if group else 0), 0)
