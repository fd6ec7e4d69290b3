"""The finished pages of one document, kept so that a run can resume.

The file is JSON lines: a `JournalHeader`, and then one `JournalEntry` a line. Each is flushed to
disk as it is made, and a line that a kill has torn is skipped. Nothing is removed until the
document itself changes.

Version 2 added `JournalEntry.weights`. Version 3 added the methods of pages that no model read, the
flags `uncovered` and `mismatch`, and fields of pages and blocks that all have defaults. An older
journal is continued under its own header.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from inferry.core.errors import InvalidRequestError
from inferry.documents.method import Method
from inferry.documents.records import Page
from inferry.system.files import printable, storing, write_atomically
from inferry.system.jsonl import encode_line
from inferry.targets.identity import Stamp

FORMAT_VERSION = 3


class JournalHeader(msgspec.Struct, frozen=True, kw_only=True):
    """A journal's first line, which says what file its pages came from."""

    version: int = FORMAT_VERSION
    source: str | None = None
    sha256: str = ""


class JournalEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A later line: either a finished page, or a note of the outputs that were written."""

    page: Page | None = None
    method: str = ""  # A hash of the model's identity, and of all else that shaped the page.
    weights: str | None = None  # The same with the model's fingerprint, where that was known.
    written: dict[str, str] = {}  # Each output's hash, by its suffix.


class JournalContents:
    """What a journal's entries add up to, for a run with one method. A later entry wins."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._without_fingerprint: set[int] = set()  # Among the reusable pages.
        self.reusable: dict[int, Page] = {}  # By number, the pages that this method made.
        self.latest: dict[int, Page] = {}  # The pages that any method made.
        self.written: dict[str, str] = {}

    def add(self, entry: JournalEntry) -> None:
        if page := entry.page:
            self.latest[page.number] = page
            self._judge(page, Stamp(entry.method, entry.weights))
        if entry.written:
            self.written = entry.written

    def _judge(self, page: Page, stamp: Stamp) -> None:
        if stamp == self._method.without_model:
            self.reusable[page.number] = page
            self._without_fingerprint.discard(page.number)
        elif stamp.holds_for(self._method.with_model):
            self.reusable[page.number] = page
            if stamp.by_weights:
                self._without_fingerprint.discard(page.number)
            else:
                self._without_fingerprint.add(page.number)
        elif stamp.shows_replaced_weights(self._method.with_model):
            while self._without_fingerprint:
                del self.reusable[self._without_fingerprint.pop()]


class Journal:
    """One document's journal file."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def header(self) -> JournalHeader | None:
        """None where the file is missing, or does not begin with a header."""
        try:
            with self._path.open("rb") as file:
                header = msgspec.json.decode(file.readline(), type=JournalHeader)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return None
        if not 1 <= header.version <= FORMAT_VERSION:
            raise InvalidRequestError(
                f"{self._path} has the version {header.version}, and this release reads "
                f"{FORMAT_VERSION}; use the newer release, or another output folder"
            )
        return header

    def read(self, header: JournalHeader, method: Method) -> JournalContents:
        """The contents are empty unless the journal was made from the bytes that `header` names."""
        contents = JournalContents(method)
        if self._continues(header):
            with self._path.open("rb") as file:
                file.readline()  # The header.
                for line in file:
                    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                        contents.add(msgspec.json.decode(line, type=JournalEntry))
        return contents

    def append(self, header: JournalHeader, entry: JournalEntry) -> None:
        """Adds an entry. A journal of other bytes is first replaced by an empty one."""
        if not self._continues(header):
            write_atomically(self._path, encode_line(header))
        with storing(f"the pages in {printable(self._path)}"), self._path.open("ab") as file:
            # The break comes first, in case the last line is torn.
            file.write(b"\n" + encode_line(entry))
            file.flush()
            os.fsync(file.fileno())

    def _continues(self, header: JournalHeader) -> bool:
        found = self.header()
        return found is not None and found.sha256 == header.sha256
