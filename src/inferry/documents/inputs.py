"""Finding the documents among the files and folders that a caller names."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from inferry.core.errors import InvalidRequestError
from inferry.documents.outputs import BOXES_SUFFIX, PICTURES_SUFFIX, STATE_FOLDER
from inferry.media import file_types
from inferry.system.files import printable, real_path

_READABLE = (
    "pdf", "png", "jpg", "jpeg", "jpe", "jfif", "webp", "gif", "tif", "tiff", "bmp", "avif", "heic",
    "heif", "hif",
)  # fmt: skip
# These are taken too, so that each gets an error and none is left out in silence.
_UNREADABLE = ("jp2", "jxl", "djvu")
# These often lie beside their own PDFs, so they get a warning, and the run does not fail.
_OTHER_DOCUMENTS = (
    "doc", "docx", "odt", "rtf", "pages", "ppt", "pptx", "odp", "xls", "xlsx", "ods", "epub", "xps",
    "oxps", "ps",
)  # fmt: skip
_SIGNATURE = re.compile(rb"%PDF-|\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*|.{4}ftyp(avif|heic)", re.S)

log = logging.getLogger("inferry")


def find_inputs(paths: list[Path], output: Path) -> list[Path]:
    """Each file once. In a folder, hidden files and our own drawings and pictures are left out."""
    found: dict[Path, Path] = {}
    for path in paths:
        files = _walk(path, real_path(output)) if path.is_dir() else [path]
        for file in files:
            found.setdefault(real_path(file), file)
    if not found:
        raise InvalidRequestError(f"there is no PDF or image in {', '.join(map(printable, paths))}")
    return list(found.values())


def _walk(top: Path, output: Path) -> Iterator[Path]:
    """The documents at every depth, and then the folders that could not be listed."""
    unreadable: list[OSError] = []
    visited = set()
    for name, folders, files in os.walk(top, onerror=unreadable.append, followlinks=True):
        parent = Path(name)
        real_parent = real_path(parent)
        if real_parent in visited:  # A link has led back to it.
            folders.clear()
            continue
        visited.add(real_parent)
        folders[:] = _visible(folders)
        holds_outputs = real_parent == output or (parent / STATE_FOLDER).is_dir()
        if holds_outputs:
            ours = (BOXES_SUFFIX, PICTURES_SUFFIX)
            folders[:] = [folder for folder in folders if not folder.endswith(ours)]
        for file in _visible(files):
            if _is_document(parent / file):
                yield parent / file
            elif Path(file).suffix[1:].lower() in _OTHER_DOCUMENTS:
                _warn_of(parent / file)
    for error in unreadable:
        yield Path(error.filename)  # So that it gets an error of its own.


def _warn_of(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if kind := file_types.identify(file):
                    log.warning("%s is left out, since it is %s", printable(path), kind)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _is_document(path: Path) -> bool:
    """Judges by the file's name, or else by its first bytes."""
    if path.suffix[1:].lower() in _READABLE + _UNREADABLE:
        return True
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(_SIGNATURE.match(file.read(12)))
    return False
