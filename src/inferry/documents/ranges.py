"""Which pages to read."""

import re
import sys
from collections.abc import Iterable

from inferry.core import checks
from inferry.core.errors import InvalidRequestError

PagesInput = str | int | Iterable[int] | None


class PageRanges:
    """From text such as `1-3,7,10-`, or from page numbers. Pages count from 1."""

    def __init__(self, given: PagesInput) -> None:
        self._ranges = [range(1, sys.maxsize)]
        if isinstance(given, str):
            self._ranges = [_range(part, given) for part in re.split("[,;]", given.strip(" ,;"))]
        elif given is not None:
            items = [given] if isinstance(given, int) else checks.items("pages", given)
            numbers = [checks.integer("pages", item, 1) for item in items or [given]]
            self._ranges = [range(number, number + 1) for number in set(numbers)]

    def within(self, count: int, name: str) -> list[int]:
        """A range may run past the end, since one range serves documents of all lengths."""
        numbers = sorted(
            {
                number
                for each in self._ranges
                for number in range(each.start, min(each.stop, count + 1))
            }
        )
        if not numbers:
            raise InvalidRequestError(
                f"{name} has {count} pages, and none of those asked for", param="pages"
            )
        return numbers


def _range(part: str, whole: str) -> range:
    match = re.fullmatch(r"\s*(\d{0,9})\s*([-–]?)\s*(\d{0,9})\s*", part)
    first = last = 0
    if match and (match[1] or match[3]) and (match[2] or not match[3]):
        first = int(match[1] or 1)
        last = int(match[3] or (sys.maxsize - 1 if match[2] else first))
    if not 1 <= first <= last:
        checks.refuse("pages", "page numbers from 1, such as 1-3,7,10-", whole)
    return range(first, last + 1)
