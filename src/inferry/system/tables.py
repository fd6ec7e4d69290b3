"""CSV and plain lines of text, read as they arrive and however they were saved."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import BinaryIO

from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.system.jsonl import Line, checked_text, split_lines

DELIMITERS = ",;\t|"
HEADER_LINES = 10  # A title, or Excel's `sep=`, may stand above the header.
_MARKS = "\ufeff\x1a"  # Files that were joined keep their byte order marks, and DOS ends with ^Z.


def read_text_lines(stream: BinaryIO, limits: Limits) -> Iterator[Line]:
    """Each line that is not blank, with its text as its value."""
    for number, (raw, position) in enumerate(split_lines(stream, limits.body_bytes), 1):
        try:
            text = _plain_text(raw, number, limits).strip()
        except InvalidRequestError as error:
            yield Line(number, position, None, error, "")
        else:
            if text:
                yield Line(number, position, text, None, text)


def _plain_text(raw: str | None, number: int, limits: Limits) -> str:
    text = checked_text(raw, number, limits)
    if "\0" in text:
        raise InvalidRequestError(f"line {number} has NUL bytes; save the file as UTF-8 text")
    return text.strip(_MARKS)


def column_key(name: str) -> str:
    """A column's name as it is compared."""
    return name.strip().casefold()


class Table:
    """A CSV file. Making one reads up to its header.

    The header is the first line that `is_header` accepts, with the delimiter that gives it the most
    columns. `wanted` describes such a line, for the error where there is none.
    """

    def __init__(
        self,
        stream: BinaryIO,
        limits: Limits,
        is_header: Callable[[list[str]], bool],
        wanted: str,
    ) -> None:
        self._lines = split_lines(stream, limits.body_bytes)
        self._limits = limits
        self._number = 0  # Of the last line that was read.
        self._position = 0
        self._error: InvalidRequestError | None = None  # From a line of the current row.
        csv.field_size_limit(min(limits.body_bytes, 2**31 - 1))
        self.columns, self._delimiter = self._find_header(is_header, wanted)
        for name, count in Counter(map(column_key, self.columns)).items():
            if name and count > 1:
                raise InvalidRequestError(f"line {self._number} has two columns named {name!r}")

    def _find_header(
        self, is_header: Callable[[list[str]], bool], wanted: str
    ) -> tuple[list[str], str]:
        first_line = ""
        for text in itertools.islice(self._texts(), HEADER_LINES):
            if self._error:
                raise self._error
            first_line = first_line or text.strip()
            readings = []
            for delimiter in DELIMITERS:
                cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
                names = [cell.strip() for cell in cells]
                if is_header(names):
                    readings.append((names, delimiter))
            if readings:
                return max(readings, key=lambda reading: len(reading[0]))
        raise InvalidRequestError(
            f"the CSV begins with {first_line[:200]!r}, and needs a header {wanted}", param="input"
        )

    def _texts(self) -> Iterator[str]:
        for raw, position in self._lines:
            self._number += 1
            self._position = position
            try:
                text = _plain_text(raw, self._number, self._limits)
            except InvalidRequestError as error:
                self._error = error
                text = (raw or "").replace("\0", "")  # Its quotes still say where the row ends.
            yield text + "\n"

    def rows(self) -> Iterator[Line]:
        """Each row that is not blank, with its cells by their columns' names as its value."""
        reader = csv.reader(
            self._texts(), delimiter=self._delimiter, skipinitialspace=True, strict=True
        )
        while True:
            number = self._number + 1
            self._error = None
            try:
                cells = next(reader, None)
                if cells is None:
                    return
                row = self._row_of(cells, number)
            except csv.Error as cause:
                error = InvalidRequestError(
                    f"the row from line {number} to {self._number} is not CSV ({cause}); a cell "
                    "with a quote in it needs quotes around it, and its own doubled"
                )
                yield Line(number, self._position, None, error, "")
            except InvalidRequestError as error:
                yield Line(number, self._position, None, error, "")
            else:
                if row:
                    yield Line(number, self._position, row, None, "")

    def _row_of(self, cells: list[str], number: int) -> dict[str, str] | None:
        if self._error:
            raise self._error
        cells = [cell.strip() for cell in cells]
        # Files that were joined repeat their header. But a lone column may hold its own name.
        repeats_header = cells == self.columns and len(cells) > 1
        if repeats_header or not any(cells):
            return None
        if any(cells[len(self.columns) :]):
            raise InvalidRequestError(
                f"line {number} has {len(cells)} cells, and the header has {len(self.columns)}; "
                f"put quotes around a cell that has {self._delimiter!r} in it"
            )
        padded = itertools.chain(cells, itertools.repeat(""))
        return {name: cell for name, cell in zip(self.columns, padded, strict=False) if name}
