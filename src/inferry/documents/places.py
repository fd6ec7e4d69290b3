"""Which files are inputs, and which name each one's outputs get."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import msgspec

from inferry.core.errors import InvalidRequestError
from inferry.core.files import printable, read_text
from inferry.documents.journal import Header, Journal

SUFFIXES = {".pdf", ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".tif", ".tiff", ".bmp"}
STATE_FOLDER = ".inferry"
BOXES_SUFFIX = ".boxes"
LONGEST_NAME_BYTES = 200


def find_inputs(paths: list[Path], output: Path) -> list[Path]:
    """Each file once. In a folder, hidden files and our own drawings are left out."""
    found: dict[Path, Path] = {}
    for path in paths:
        for file in _walk(path, output.resolve()) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    if not found:
        raise InvalidRequestError(f"there is no PDF or image in {', '.join(map(printable, paths))}")
    return list(found.values())


def _walk(top: Path, output: Path) -> Iterator[Path]:
    unreadable: list[OSError] = []
    for parent, folders, files in os.walk(top, onerror=unreadable.append):
        ours = Path(parent).resolve() == output or Path(parent, STATE_FOLDER).is_dir()
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and not (ours and name.endswith(BOXES_SUFFIX))
        )
        names = (name for name in sorted(files) if not name.startswith("."))
        yield from (Path(parent, name) for name in names if Path(name).suffix.lower() in SUFFIXES)
    yield from (Path(error.filename) for error in unreadable)  # So that each gets its error.


class Place:
    """One document's files in the output folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self.markdown, self.json = folder / f"{name}.md", folder / f"{name}.json"
        self.boxes = folder / f"{name}{BOXES_SUFFIX}"
        self.journal = Journal(folder / STATE_FOLDER / f"{name}.jsonl")

    def owner(self) -> Header | None:
        """Whose they are. Files that we did not write have an owner too, who is nobody."""
        if header := self.journal.header():
            return header
        try:
            return msgspec.json.decode(read_text(self.json), type=Header)
        except (InvalidRequestError, msgspec.DecodeError):
            return Header() if self.json.exists() or self.markdown.exists() else None


class Places:
    """No input ever takes the name of another, from this run or an earlier one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._taken: set[str] = set()

    def claim(self, path: Path, header: Header) -> Place:
        """Its stem if that is free; or its whole name; or its stem with a hash of its path."""
        stem, whole = (
            printable(name).replace("\\", "_").encode()[:LONGEST_NAME_BYTES].decode(errors="ignore")
            for name in (path.stem, path.name)
        )
        tag = hashlib.sha256(bytes(path.resolve())).hexdigest()
        names = [
            name
            for name in (stem, whole, f"{stem}-{tag[:8]}", tag)
            if _folded(name) not in self._taken
        ]
        owners = {name: Place(self._folder, name).owner() for name in names}
        own = (name for name, owner in owners.items() if owner and _is_same(owner, header))
        name = next(own, None) or next((name for name in names if owners[name] is None), tag)
        self._taken.add(_folded(name))
        return Place(self._folder, name)


def _is_same(owner: Header, header: Header) -> bool:
    """The same path, or the same bytes after a move."""
    moved = owner.sha256 == header.sha256 and not Path(owner.source or "").is_file()
    return owner.source == header.source or moved


def _folded(name: str) -> str:
    """As a file system that ignores case sees it."""
    return unicodedata.normalize("NFC", name).casefold()
