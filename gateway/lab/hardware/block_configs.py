"""Reads `block_configs`, by which each layer of a pruned Nemotron has sizes of its own."""

from gateway.lab.hardware.shapes import Config

ATTENTION, FEED_FORWARD = "attention", "ffn"
_KNOWN = {ATTENTION: ("n_heads_in_group",), FEED_FORWARD: ("ffn_mult", "intermediate_size")}


def check(config: Config, layers: int, unknown: list[str]) -> None:
    for values in config.items("block_configs", dict, layers):
        block = Config(values, "block_configs.")
        for name, keys in _KNOWN.items():
            half = block.section(name)
            half.skip("no_op", *keys)
            unknown += [f"block_configs' {key}" for key in half.unread()]
        unknown += [f"block_configs' {key}" for key in block.unread()]


def has(config: Config, number: int, half: str) -> bool:
    return not _half(config, number, half).flag("no_op")


def kv_heads(config: Config, number: int, heads: int) -> int:
    """0 if the layer has no number of its own."""
    group = _half(config, number, ATTENTION).size("n_heads_in_group", default=0, most=heads)
    return group and heads // group


def inner_size(config: Config, number: int, hidden: int) -> int:
    """0 if the layer has no size of its own."""
    own = _half(config, number, FEED_FORWARD)
    inner = int(2 * own.ratio("ffn_mult") * hidden / 3)
    return inner + -inner % 256 or own.size("intermediate_size", default=0)


def _half(config: Config, number: int, half: str) -> Config:
    blocks = config.items("block_configs", dict)
    return Config(blocks[number] if blocks else {}, f"block_configs[{number}].").section(half)
