"""Knows the names that traces and exports give their columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass

_INPUT = (
    *("inputtokens", "prompttokens", "contexttokens", "inputlength", "requesttokens"),
    *("numprefilltokens", "inputtoks", "inputlen", "promptlength", "promptlen", "isl"),
    *("tokensprompt", "inputtokencount", "genaiusageinputtokens", "input"),
)
_OUTPUT = (
    *("outputtokens", "completiontokens", "generatedtokens", "outputlength", "responsetokens"),
    *("numdecodetokens", "outputtoks", "outputlen", "osl"),
    *("tokenscompletion", "outputtokencount", "genaiusageoutputtokens", "output"),
)
# Of several, the first is used.
_TIMES = (
    *("timestamp", "arrivaltime", "arrivedat", "time", "arrival", "starttime", "startedat"),
    *("starttimestamp", "requeststarttime", "requesttimestamp", "requestcreatedat", "receivedat"),
    *("createdat", "created", "timegenerated", "datetime", "ts", "date"),
)
_UNITS = {
    "s": "s|secs?|seconds",
    "ms": "ms|msec|millis|milliseconds",
    "us": "us|usec|micros|microseconds",
    "ns": "ns|nsec|nanos?|nanoseconds",
}
_UNIT = "|".join(f"(?P<{unit}>{spellings})" for unit, spellings in _UNITS.items())
_CLOCK = "(?:utc|gmt|local|iso|unix|epoch)*"
_TIME = re.compile(f"{_CLOCK}(?P<stem>{'|'.join(_TIMES)}){_CLOCK}(?:(?:in)?(?:{_UNIT}))?")
_NAMED_UNIT = re.compile(rf"[\W_](?:{_UNIT})\W*$", re.IGNORECASE)

# Anthropic's API leaves these out of its input_tokens, and other sources include them.
CACHED = ("cachereadinputtokens", "cachecreationinputtokens")
# A provider's usage report has a row for each hour or day.
REQUESTS_IN_A_ROW = ("nummodelrequests", "nrequests", "apirequests")


@dataclass(frozen=True)
class Columns:
    """By their normalised names. A name is empty if there is no such column."""

    input: str
    output: str
    # The likeliest first.
    times: tuple[str, ...]


def find_columns(names: Collection[str]) -> Columns:
    found = [match for name in names if (match := _TIME.fullmatch(name))]
    found.sort(key=lambda match: (_TIMES.index(match["stem"]), len(match[0])))
    prompt, output = (next((n for n in known if n in names), "") for known in (_INPUT, _OUTPUT))
    return Columns(prompt, output, tuple([match[0] for match in found]))


def is_header(names: Collection[str]) -> bool:
    return any(name in names for name in _INPUT) and any(name in names for name in _OUTPUT)


def unit_in(name: str, spelling: str) -> str | None:
    """The unit of time that a column's name gives, as in `arrival_time_ns` or `offset (ms)`."""
    match = _NAMED_UNIT.search(spelling) or _TIME.fullmatch(name)
    # Unless it is set apart, an s is only a plural.
    if not match or (match.re is _TIME and match["s"] == "s"):
        return None
    return next((unit for unit in _UNITS if match[unit]), None)
