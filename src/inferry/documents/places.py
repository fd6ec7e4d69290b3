"""Which files are inputs, and which name each one's outputs get."""

import contextlib
import hashlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import msgspec

from inferry.core.errors import InvalidRequestError
from inferry.documents.journal import Header, Journal
from inferry.system.files import printable, read_text

# The last few cannot be read. They are taken all the same, so that each gets its error.
_SUFFIXES = "pdf png jpg jpeg jpe jfif webp gif tif tiff bmp heic heif avif jp2 jxl djvu"
_SIGNATURES = (b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*")
STATE_FOLDER = ".inferry"
BOXES_SUFFIX = ".boxes"
LONGEST_NAME_BYTES = 200


def find_inputs(paths: list[Path], output: Path) -> list[Path]:
    """Each file once. In a folder, hidden files and our own drawings are left out."""
    found: dict[Path, Path] = {}
    for path in paths:
        for file in _walk(path, real(output)) if path.is_dir() else [path]:
            found.setdefault(real(file), file)
    if not found:
        raise InvalidRequestError(f"there is no PDF or image in {', '.join(map(printable, paths))}")
    return list(found.values())


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # pathlib's raises for a link that loops.


def _walk(top: Path, output: Path) -> Iterator[Path]:
    unreadable: list[OSError] = []
    visited = set()
    for name, folders, files in os.walk(top, onerror=unreadable.append, followlinks=True):
        parent = Path(name)
        if real(parent) in visited:
            folders.clear()
            continue
        visited.add(real(parent))
        ours = real(parent) == output or (parent / STATE_FOLDER).is_dir()
        shown = (each for each in sorted(folders) if not each.startswith("."))
        folders[:] = [each for each in shown if not (ours and each.endswith(BOXES_SUFFIX))]
        yield from filter(
            _is_document, (parent / each for each in sorted(files) if not each.startswith("."))
        )
    yield from (Path(error.filename) for error in unreadable)  # So that each gets its error.


def _is_document(path: Path) -> bool:
    """By its name, or else by its first bytes."""
    if path.suffix[1:].lower() in _SUFFIXES.split():
        return True
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(8).startswith(_SIGNATURES)
    return False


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
        tag = hashlib.sha256(bytes(real(path))).hexdigest()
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
