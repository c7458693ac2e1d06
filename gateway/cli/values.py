"""Types for flags."""

import argparse
import re
from math import isfinite


def duration(text: str) -> float:
    from gateway.config.values import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r:.40}: {error}") from None


def slo(text: str) -> float | str:
    return "auto" if text.strip().lower() == "auto" else duration(text)


def url(text: str) -> str:
    from gateway.config.values import parse_url

    try:
        return parse_url(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive(text: str) -> float:
    try:
        if isfinite(number := float(text)) and 0 < number <= 1e9:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r:.40}")


def count(text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        both = f"{text.replace('.', '')}, or {text[:-4]}"
        raise argparse.ArgumentTypeError(f"{text} could have decimals or thousands; write {both}")
    if not (number := positive(re.sub(r",(?=\d{3}\b)", "", text))).is_integer():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r:.40}")
    return int(number)


def key(text: str) -> str:
    from gateway.errors import UsageError

    if not (text.isascii() and text.isprintable()):
        raise UsageError("a key must be printable ASCII")
    return text.strip()
