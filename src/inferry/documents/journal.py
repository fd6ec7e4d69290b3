"""The finished pages of one document, kept so that a run can resume.

The file is JSON lines: a `Header`, then an `Entry` a line, each flushed to disk as it is made. A
line that a kill has torn is skipped. Nothing is removed until the document itself changes.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from inferry.core.errors import InvalidRequestError
from inferry.documents.records import Page
from inferry.system.files import write_atomically
from inferry.system.jsonl import encode_line

FORMAT_VERSION = 1


class Header(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    source: str | None = None
    sha256: str = ""


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A finished page; or a note of the outputs that were written."""

    page: Page | None = None
    method: str = ""  # A hash of the model, and of all else that shaped the page.
    written: dict[str, str] = {}  # Each output's hash, by its suffix.


def latest_pages(entries: list[Entry], method: str | None = None) -> dict[int, Page]:
    """The latest of each: by this method, or by any."""
    chosen = (each for each in entries if method in (None, each.method))
    return {each.page.number: each.page for each in chosen if each.page}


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

    def entries(self, header: Header) -> list[Entry]:
        """Those that were made from the same bytes, oldest first."""
        entries = []
        if self._continues(header):
            with self._path.open("rb") as file:
                for line in file:
                    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                        entries.append(msgspec.json.decode(line, type=Entry))
        return entries

    def pages(self, header: Header, method: str) -> dict[int, Page]:
        return latest_pages(self.entries(header), method)

    def append(self, header: Header, entry: Entry) -> None:
        if not self._continues(header):
            write_atomically(self._path, encode_line(header))
        with self._path.open("ab") as file:
            # The break comes first, in case the last line is torn.
            file.write(b"\n" + encode_line(entry))
            file.flush()
            os.fsync(file.fileno())

    def _continues(self, header: Header) -> bool:
        return (found := self.header()) is not None and found.sha256 == header.sha256
