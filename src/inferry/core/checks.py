"""Checks on values from outside. Each returns the clean value, or refuses it by name."""

import contextlib
import math
import numbers
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import msgspec

from inferry.core.errors import InvalidRequestError

T = TypeVar("T")

LARGEST_INT32 = 2**31 - 1
SIZE_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def refuse(name: str, expected: str, value: object) -> NoReturn:
    """Raises the error "NAME must be EXPECTED, not VALUE", with a long value shortened."""
    huge = isinstance(value, int) and value.bit_length() > 256
    shown = "a huge number" if huge else reprlib.repr(value)
    raise InvalidRequestError(f"{name} must be {expected}, not {shown}", param=name)


def integer(name: str, value: object, low: int, high: int = LARGEST_INT32) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        result = int(value)
        if low <= result <= high:
            return result
    refuse(name, f"a whole number from {low:,} to {high:,}", value)


def whole(value: Any) -> Any:
    """Turns 3.0 into 3, since pandas and spreadsheets write one for the other. All else stays."""
    exact = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if exact else value


def number(name: str, value: object, low: float, high: float = 1e9) -> float:
    result = math.nan
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            result = float(value)
    if not low <= result <= high:
        refuse(name, f"a number from {low:g} to {high:g}", value)
    return result


def one_of(name: str, value: T, choices: Collection[object]) -> T:
    if value not in choices:
        refuse(name, "one of " + ", ".join(map(str, choices)), value)
    return value


def word(name: str, value: object, choices: Collection[str]) -> str:
    """One of the lower-case `choices`, in whatever case and with whatever spaces it was typed."""
    if isinstance(value, str):
        typed = value.strip().lower()
        if typed in choices:
            return typed
    refuse(name, "one of " + ", ".join(choices), value)


def items(name: str, value: object) -> list[Any]:
    """A list, from any iterable that is not text, bytes or a mapping."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        refuse(name, "a list", value)
    return list(value)


def token_ids(name: str, value: object) -> list[int]:
    ids = items(name, value)
    if all(type(token) is int and 0 <= token <= LARGEST_INT32 for token in ids):
        return ids
    return [integer(name, token, 0) for token in ids]


def positions(value: object) -> list[int]:
    return [integer("positions", each, -LARGEST_INT32) for each in items("positions", value)]


def size(name: str, value: object) -> int:
    """Bytes, from a number or from text such as `512MiB` or `4GB`. Units are powers of 1,024."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])i?)?b?", value.strip().lower())
        if not match:
            refuse(name, "a size such as 512MB or 4GB", value)
        amount, unit = match.groups(default="")
        if not unit and float(amount) < 2**20:
            refuse(name, f"a size with its unit, such as {amount}GB", value)
        value = int(float(amount) * 1024 ** SIZE_UNITS[unit])
    return integer(name, value, 1, 2**62)


def record(name: str, value: object, kind: type[T]) -> T:
    """Builds a typed record from plain data."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, InvalidRequestError):
            raise error.__cause__ from None
        problem, _, path = str(error).partition(" - at `$")
        place = (name + path.rstrip("`")).lstrip(".")
        message = f"{place}: {problem[:300]}" if place else problem[:300]
        missing = re.fullmatch(r"Object missing required field `(\w+)`", problem)
        param = f"{place}.{missing[1]}".lstrip(".") if missing else place
        raise InvalidRequestError(message, param=param or None) from None


def format_count(count: int) -> str:
    """Such as 1.7B or 134.5M."""
    if count >= 10**9:
        return f"{count / 10**9:.1f}B"
    if count >= 10**6:
        return f"{count / 10**6:.1f}M"
    return f"{count / 10**3:.1f}K"


def format_size(count: float) -> str:
    """A number of bytes for people to read, such as `512 MiB` or `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
