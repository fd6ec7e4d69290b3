"""Which pages to read."""

import re
import sys
from collections.abc import Iterable

from inferry.core import checks
from inferry.core.errors import InvalidRequestError

PagesInput = str | int | Iterable[int] | None


class PageRanges:
    """A choice of pages, from text such as `1-3,7,10-` or from numbers. Pages count from 1."""

    def __init__(self, given: PagesInput) -> None:
        self._ranges = [range(1, sys.maxsize)]
        if isinstance(given, str):
            self._ranges = [_range(part, given) for part in re.split("[,;]", given.strip(" ,;"))]
        elif given is not None:
            items = [given] if isinstance(given, int) else checks.items("pages", given)
            if not items:
                checks.refuse("pages", "at least one page number", given)
            numbers = [checks.integer("pages", item, 1) for item in items]
            self._ranges = [range(number, number + 1) for number in set(numbers)]

    def within(self, count: int, name: str) -> list[int]:
        """The chosen pages of a document that has `count`, in order.

        A range may run past the end, since one range serves documents of all lengths.
        """
        numbers: set[int] = set()
        for each in self._ranges:
            numbers.update(range(each.start, min(each.stop, count + 1)))
        if not numbers:
            raise InvalidRequestError(
                f"{name} has {count} pages, and none of those asked for", param="pages"
            )
        return sorted(numbers)


def _range(part: str, whole: str) -> range:
    """Reads `7`, `1-3`, `-3` or `10-`, which is one part of the text `whole`."""
    first = last = 0
    if match := re.fullmatch(r"\s*(\d{0,9})\s*([-–]?)\s*(\d{0,9})\s*", part):
        start, dash, end = match.groups()
        if dash and (start or end):
            first = int(start) if start else 1
            last = int(end) if end else sys.maxsize - 1
        elif start and not end:
            first = last = int(start)
    if not 1 <= first <= last:
        checks.refuse("pages", "page numbers from 1, such as 1-3,7,10-", whole)
    return range(first, last + 1)
