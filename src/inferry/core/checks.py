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
    huge = isinstance(value, int) and value.bit_length() > 256
    shown = "a huge number" if huge else reprlib.repr(value)
    raise InvalidRequestError(f"{name} must be {expected}, not {shown}", param=name)


def integer(name: str, value: object, low: int, high: int = LARGEST_INT32) -> int:
    integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (integral and low <= (result := int(value)) <= high):  # type: ignore[call-overload]
        refuse(name, f"a whole number from {low:,} to {high:,}", value)
    return int(result)


def whole(value: Any) -> Any:
    """3.0 as 3, since pandas and spreadsheets write one for the other. All else stays."""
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
    """One of our own lower-case words, however a person typed it."""
    typed = value.strip().lower() if isinstance(value, str) else None
    return typed if typed and typed in choices else str(one_of(name, value, list(choices)))


def items(name: str, value: object) -> list[Any]:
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
        if not match[2] and float(match[1]) < 2**20:
            refuse(name, f"a size with its unit, such as {match[1]}GB", value)
        value = int(float(match[1]) * 1024 ** SIZE_UNITS[match[2] or ""])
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


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.1f} {unit}" if unit == "GiB" else f"{count:.0f} {unit}"
