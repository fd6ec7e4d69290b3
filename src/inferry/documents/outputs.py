"""Each document's files in the output folder: their name, and how they are replaced."""

import hashlib
import unicodedata
from pathlib import Path
from typing import NamedTuple

import msgspec

from inferry.core.errors import InvalidRequestError
from inferry.documents.journal import Journal, JournalHeader
from inferry.documents.pictures import PictureFolder
from inferry.system.files import file_digest, printable, read_text, real_path, write_atomically

STATE_FOLDER = ".inferry"
BOXES_SUFFIX = ".boxes"
PICTURES_SUFFIX = ".pictures"
LONGEST_NAME_BYTES = 200


class OutputOptions(NamedTuple):
    """What a run writes besides each document's text. None of it changes how a page is read."""

    boxes: bool = False
    pictures: bool = False
    keep_headers: bool = False


class OutputFiles:
    """The files of one name in the output folder. They need not exist yet."""

    def __init__(self, folder: Path, name: str) -> None:
        self.markdown = folder / f"{name}.md"
        self.json = folder / f"{name}.json"
        self.boxes = folder / f"{name}{BOXES_SUFFIX}"
        self.pictures = PictureFolder(folder / f"{name}{PICTURES_SUFFIX}")
        self.journal = Journal(folder / STATE_FOLDER / f"{name}.jsonl")

    def owner(self) -> JournalHeader | None:
        """The input that they were made from, or None if the name is free.

        Files that we did not write get an empty header, which matches no input.
        """
        if header := self.journal.header():
            return header
        try:
            return msgspec.json.decode(read_text(self.json), type=JournalHeader)
        except (InvalidRequestError, msgspec.DecodeError):
            return JournalHeader() if self.json.exists() or self.markdown.exists() else None


class OutputFolder:
    """Gives each input a name. None ever takes another's, from this run or an earlier one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._taken: set[str] = set()

    def claim(self, path: Path, header: JournalHeader) -> OutputFiles:
        name = self._choose_name(path, header)
        self._taken.add(_folded(name))
        return OutputFiles(self._folder, name)

    def _choose_name(self, path: Path, header: JournalHeader) -> str:
        """The name that an earlier run gave this input, or else the first that is free."""
        stem = _safe_name(path.stem)
        path_hash = hashlib.sha256(bytes(real_path(path))).hexdigest()
        owners = {}
        for name in (stem, _safe_name(path.name), f"{stem}-{path_hash[:8]}", path_hash):
            if _folded(name) not in self._taken:
                owners[name] = OutputFiles(self._folder, name).owner()
        for name, owner in owners.items():
            if owner and _is_same_input(owner, header):
                return name
        for name, owner in owners.items():
            if owner is None:
                return name
        return path_hash


def replace_output(path: Path, data: bytes, last_written: str | None) -> str:
    """Writes an output, and returns its hash. `last_written` is the hash of what we last wrote.

    A file that was corrected by hand is left alone while we have nothing new for it. Once we do,
    the corrected file is kept as a backup.
    """
    digest = hashlib.sha256(data).hexdigest()
    if path.exists():
        on_disk = file_digest(path)
        if digest in (on_disk, last_written):
            return digest
        was_corrected = last_written and on_disk != last_written
        if was_corrected:
            write_atomically(path.with_name(f"{path.name}.{on_disk[:8]}.bak"), path.read_bytes())
    write_atomically(path, data)
    return digest


def _safe_name(name: str) -> str:
    encoded = printable(name).replace("\\", "_").encode()
    return encoded[:LONGEST_NAME_BYTES].decode(errors="ignore")


def _is_same_input(owner: JournalHeader, header: JournalHeader) -> bool:
    """Whether they have the same path, or the same bytes after a move."""
    moved = owner.sha256 == header.sha256 and not Path(owner.source or "").is_file()
    return owner.source == header.source or moved


def _folded(name: str) -> str:
    """The name as a file system that ignores case sees it."""
    return unicodedata.normalize("NFC", name).casefold()
