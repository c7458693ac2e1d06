"""What a client's headers say: its SLO and its request id."""

import re
from collections.abc import Mapping
from functools import lru_cache
from random import getrandbits

from gateway.errors import bad_request
from gateway.scheduling.types import Slo

LONGEST_SLO_MS = 86_400_000
_REQUEST_ID = re.compile(r"[!-~][ -~]{0,199}")
_MILLISECONDS = re.compile(r"(\d{1,12}\.?\d{0,20})\s*(?:ms)?", re.IGNORECASE | re.ASCII)


def request_id(headers: Mapping[str, str]) -> str:
    """The client's own, where it is fit to put in a header and a log."""
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else f"{getrandbits(128):032x}"


def class_name(headers: Mapping[str, str], is_flex: bool) -> str:
    """Empty if it asks for none."""
    return headers.get("x-slo-class", "").strip().lower() or ("batch" if is_flex else "")


def requested_slo(
    headers: Mapping[str, str], classes: Mapping[str, Slo], default: str, is_flex: bool
) -> Slo:
    name = class_name(headers, is_flex)
    slo = classes.get(name or default)
    if slo is None:
        raise bad_request(f"X-SLO-Class must be one of {', '.join(classes)}.", "X-SLO-Class")
    ttft = _seconds(headers, "X-SLO-TTFT-Ms", "x-llm-d-slo-ttft-ms")
    tpot = _seconds(headers, "X-SLO-TPOT-Ms", "x-llm-d-slo-tpot-ms")
    return _with_times(slo, ttft, tpot) if ttft or tpot else slo


@lru_cache(maxsize=128)
def _with_times(slo: Slo, ttft: float | None, tpot: float | None) -> Slo:
    return slo.with_times(ttft, tpot)


def _seconds(headers: Mapping[str, str], *names: str) -> float | None:
    for name in names:
        if (value := headers.get(name.lower())) is not None:
            match = _MILLISECONDS.fullmatch(value.strip())
            if not match or not 0 < float(match[1]) <= LONGEST_SLO_MS:
                message = f"{name} must be a number of milliseconds, above 0 and at most a day."
                raise bad_request(message, name)
            return float(match[1]) / 1000
    return None
