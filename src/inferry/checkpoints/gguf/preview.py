"""Opening a GGUF model that is still on the hub, from a few ranges of its bytes.

Each part has a local stand-in of the same size, which is one hole but for the bytes that have been
fetched. So the usual readers judge the model, and they refuse just what a load would.
"""

import contextlib
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from inferry.checkpoints import file_kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.header import MAX_HEADER_BYTES, Header, StoredTensor
from inferry.checkpoints.tensors import ReadRows, Rows
from inferry.core.errors import CheckpointError, InferryError

FIRST_BYTES = 2**20  # A header has from 1 to 16 MB, most of which is the vocabulary.
GROWTH = 4

# From a file's name, a start and a stop, to those bytes and the size of the whole file.
FetchRange = Callable[[str, int, int], tuple[bytes, int]]


@contextlib.contextmanager
def preview(
    remote: Checkpoint, parts: list[str], fetch_range: FetchRange, label: str
) -> Iterator[GgufCheckpoint]:
    """The model with its headers. A tensor is fetched only if it is read.

    An error from within the block says `label` where it would name the stand-ins' folder.
    """
    with tempfile.TemporaryDirectory(prefix="inferry-") as folder:
        try:
            yield _open(Checkpoint(remote.source, Path(folder)), parts, fetch_range)
        except InferryError as error:
            error.args = (str(error).replace(folder + os.sep, f"{label}/"),)
            raise


def _open(local: Checkpoint, parts: list[str], fetch_range: FetchRange) -> GgufCheckpoint:
    readers: dict[str, Callable[[ReadRows, int, int], Rows]] = {}  # By the tensor's name.
    for part in parts:
        stand_in = _StandIn(local.folder / part, partial(fetch_range, part))
        for name, stored in stand_in.read_header().tensors.items():
            readers[name] = partial(stand_in.read_rows, stored)
    model = GgufCheckpoint(local, parts)
    # Some settings are stored as small tensors, as Llama 3's rope scaling is.
    for name in readers.keys() & model.tensors.keys():
        tensor = model.tensors[name]
        model.tensors[name] = tensor._replace(read=partial(readers[name], tensor.read))
    return model


class _StandIn:
    """A sparse local file for a remote one."""

    def __init__(self, path: Path, fetch: Callable[[int, int], tuple[bytes, int]]) -> None:
        self._path = path
        self._fetch = fetch
        self._start, self._size = fetch(0, FIRST_BYTES)
        self._fetched_tensors: set[int] = set()  # By where they start.
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w+b") as file:
            if sys.platform == "win32" and self._size:  # There, `truncate` writes every zero.
                mmap.mmap(file.fileno(), self._size).close()
            else:
                file.truncate(self._size)
            file.write(self._start)

    def read_header(self) -> Header:
        """A header does not give its length, so more is fetched until all of it is here."""
        is_gguf = file_kinds.kind_of(self._start) == file_kinds.GGUF
        most = min(self._size, MAX_HEADER_BYTES) if is_gguf else 0
        fetched = len(self._start)
        while fetched < most:
            with contextlib.suppress(CheckpointError):  # The hole reads as damage.
                header = Header(self._path)
                starts = [tensor.start for tensor in header.tensors.values()]
                if starts and min(starts) <= fetched:
                    return header
            stop = min(GROWTH * fetched, most)
            self._fill(fetched, stop)
            fetched = stop
        return Header(self._path)

    def read_rows(self, stored: StoredTensor, read: ReadRows, start: int, stop: int) -> Rows:
        if stored.start not in self._fetched_tensors:
            self._fill(stored.start, stored.start + stored.size)
            self._fetched_tensors.add(stored.start)
        return read(start, stop)

    def _fill(self, start: int, stop: int) -> None:
        data, _ = self._fetch(start, stop)
        with self._path.open("r+b") as file:
            file.seek(start)
            file.write(data)
