"""The finished pages of one document, kept so that a run can resume.

The file is JSON lines: a `Header`, then a `Page` a line, each flushed to disk as it is finished.
A line that a kill has torn is skipped.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from inferry.core.errors import InvalidRequestError
from inferry.core.files import write_atomically
from inferry.documents.records import Page
from inferry.openai_api.replies import encode_line

FORMAT_VERSION = 1


class Header(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    source: str | None = None
    sha256: str = ""
    method: str = ""  # A hash of the model, and of all else that shapes a page's result.


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path

    def header(self) -> Header | None:
        try:
            with self._path.open("rb") as file:
                header = msgspec.json.decode(file.readline(), type=Header)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return None
        if header.version != FORMAT_VERSION:
            raise InvalidRequestError(
                f"{self._path} has the version {header.version}, and this release reads "
                f"{FORMAT_VERSION}; use the newer release, or another output folder"
            )
        return header

    def pages(self, header: Header) -> dict[int, Page]:
        """Those that were made from the same file, by the same method."""
        pages = {}
        if self._continues(header):
            with self._path.open("rb") as file:
                for line in file:
                    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                        page = msgspec.json.decode(line, type=Page)
                        pages[page.number] = page
        return pages

    def append(self, header: Header, page: Page) -> None:
        """An older method's pages go only now, when there is something to replace them."""
        if not self._continues(header):
            write_atomically(self._path, encode_line(header))
        with self._path.open("ab") as file:
            file.write(b"\n" + encode_line(page))  # The break first, in case the last line is torn.
            file.flush()
            os.fsync(file.fileno())

    def _continues(self, header: Header) -> bool:
        found = self.header()
        return found is not None and (found.sha256, found.method) == (header.sha256, header.method)
