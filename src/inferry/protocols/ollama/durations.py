"""Reads `keep_alive`, which is seconds, or a duration as Go spells one."""

import math
import re

from inferry.core import checks
from inferry.core.requests import KeepAlive

UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(UNIT_SECONDS)})")
_DURATION = re.compile(rf"(?P<sign>[+-]?)(?:(?P<seconds>{_NUMBER})|(?:{_TERM.pattern}){{1,7}})")


def read_keep_alive(given: float | str | None) -> KeepAlive:
    """Any negative duration is for ever."""
    if given is None or given == "":
        return None
    seconds = _seconds_in(given) if isinstance(given, str) else given
    return math.inf if seconds < 0 else seconds


def _seconds_in(text: str) -> float:
    match = _DURATION.fullmatch(text.strip())
    if not match:
        checks.refuse("keep_alive", "seconds, or a duration such as 5m or 1h30m", text)
    if match["seconds"]:
        seconds = float(match["seconds"])
    else:
        seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in _TERM.findall(text))
    return -seconds if match["sign"] == "-" else seconds
