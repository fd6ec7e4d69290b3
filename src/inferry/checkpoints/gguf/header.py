"""One GGUF file's metadata and tensors. No count or offset is trusted before it is checked."""

import math
import mmap
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints.folder import LFS_ADVICE, LFS_POINTER
from inferry.checkpoints.gguf.blocks import AMBIGUOUS, OTHER_TYPES, PQ2_0, SUPPORTED, TYPES, Type
from inferry.core.errors import CheckpointError, UnsupportedModelError
from inferry.system import memory

SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
MOST_ENTRIES = 2**16  # Keys, or tensors.
MOST_VALUES = 2**23  # In all the arrays together.
MOST_BYTES = 2**28


class Stored(NamedTuple):
    path: Path
    start: int  # In the file.
    shape: tuple[int, ...]  # Rows first.
    type: Type

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.type.block * self.type.block_bytes

    def row_bytes(self, first: int, end: int) -> NDArray[np.uint8]:
        size = self.size // self.shape[0]
        try:
            data = np.fromfile(
                self.path, np.uint8, (end - first) * size, offset=self.start + first * size
            )
            return data.reshape(end - first, size)
        except (OSError, ValueError):
            raise CheckpointError(f"{self.path} changed while it was being read") from None


class _Listed(NamedTuple):
    offset: int
    name: str
    shape: tuple[int, ...]
    type: int


class Header:
    def __init__(self, path: Path) -> None:
        self.path, self._at, self._values = path, 0, 0
        try:
            self._data: mmap.mmap = memory.map_file(path)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        except ValueError:
            self._damaged("it is empty")
        with self._data:
            self._size = len(self._data)
            self._check_start()
            tensors, keys = self._count(MOST_ENTRIES), self._count(MOST_ENTRIES)
            self.metadata: dict[str, Any] = {}
            for _ in range(keys):
                key = self._strings(1)[0]
                self.metadata[key] = self._value(self._scalar("I"))
            listed = sorted(self._tensor() for _ in range(tensors))
        self.tensors = self._place(listed)

    def _damaged(self, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.path} is truncated or damaged ({problem}); download it again")

    def _check_start(self) -> None:
        if self._data[: len(LFS_POINTER)] == LFS_POINTER.encode():
            raise CheckpointError(f"{self.path} {LFS_ADVICE}")
        if self._take(4) != b"GGUF":
            raise CheckpointError(f"{self.path} is no GGUF file")
        if (version := self._scalar("I")) not in (2, 3):
            kind = f"has GGUF version {version}" if version & 0xFFFF else "is big-endian"
            raise UnsupportedModelError(f"{self.path} {kind}; little-endian 2 and 3 are supported")

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > min(self._size, MOST_BYTES):
            self._damaged("its header runs past its end")
        return self._data[self._at - size : self._at]

    def _scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _count(self, most: int) -> int:
        if (count := int(self._scalar("Q"))) > most:
            self._damaged(f"it claims {count:,} entries")
        return count

    def _strings(self, count: int) -> list[str]:
        take = self._take
        return [
            take(int.from_bytes(take(8), "little")).decode(errors="replace") for _ in range(count)
        ]

    def _value(self, kind: int) -> Any:
        is_array, count = kind == ARRAY, 1
        if is_array:
            kind, count = self._scalar("I"), self._count(MOST_VALUES - self._values)
            self._values += count
        if kind == STRING:
            values = self._strings(count)
        elif code := SCALARS.get(kind):
            values = list(
                struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code)))
            )
        else:
            self._damaged(f"a value has the type {kind}")
        return values if is_array else values[0]

    def _tensor(self) -> _Listed:
        name, rank = self._strings(1)[0][:200], self._scalar("I")
        if not 1 <= rank <= 4:
            self._damaged(f"{name!r} has {rank} dimensions")
        shape = tuple(self._scalar("Q") for _ in range(rank))[::-1]
        kind, offset = self._scalar("I"), self._scalar("Q")
        if kind not in TYPES:
            raise UnsupportedModelError(
                f"{self.path} stores {name!r} as {OTHER_TYPES.get(kind, f'type {kind}')}; "
                f"the supported types are {SUPPORTED}"
            )
        return _Listed(offset, name, shape, kind)

    def _place(self, listed: list[_Listed]) -> dict[str, Stored]:
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            self._damaged("its alignment is no power of two")
        start = -(-self._at // alignment) * alignment
        rooms = [
            end - begin
            for begin, end in pairwise([*(each.offset for each in listed), self._size - start])
        ]
        meaning = self._meaning_of_42(listed, rooms, alignment)
        tensors = {}
        for (offset, name, shape, kind), room in zip(listed, rooms, strict=True):
            stored = Stored(
                self.path, start + offset, shape, TYPES[meaning if kind == AMBIGUOUS else kind]
            )
            if name in tensors or not all(shape) or shape[-1] % stored.type.block:
                self._damaged(f"{name!r} is repeated, or has the shape {shape}")
            if len(shape) == 1 and stored.type.decode:
                raise UnsupportedModelError(
                    f"{self.path} stores the vector {name!r} as {stored.type.name}"
                )
            if offset % alignment or stored.size > room:
                self._damaged(f"{name!r} does not fit its place")
            tensors[name] = stored
        return tensors

    def _meaning_of_42(self, listed: list[_Listed], rooms: list[int], alignment: int) -> int:
        """Only the room that its tensors take tells the two apart."""
        doubtful = [
            (each.shape, room)
            for each, room in zip(listed, rooms, strict=True)
            if each.type == AMBIGUOUS
        ]
        fitting = [
            kind
            for kind in (AMBIGUOUS, PQ2_0)
            if all(
                shape[-1] % TYPES[kind].block == 0
                and 0 <= room - Stored(self.path, 0, shape, TYPES[kind]).size < alignment
                for shape, room in doubtful
            )
        ]
        if not fitting:
            self._damaged("its Q2_0 tensors fit blocks of neither 64 nor 128")
        if doubtful and len(fitting) > 1:
            raise UnsupportedModelError(
                f"{self.path} is ambiguous: its Q2_0 blocks may hold 64 or 128"
            )
        return fitting[0]
