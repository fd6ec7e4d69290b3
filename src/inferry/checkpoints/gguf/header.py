"""One GGUF file's metadata and tensors. No count or offset is trusted before it is checked."""

import math
import mmap
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints import file_kinds
from inferry.checkpoints.gguf.blocks import OTHER_TYPES, PQ2_0, Q2_0, SUPPORTED, TYPES, GgmlType
from inferry.core.errors import CheckpointError, UnsupportedModelError
from inferry.system import memory

# The types of metadata values: the scalars, with their codes in `struct`, and the two others.
STRUCT_CODES = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip
STRING, ARRAY = 8, 9
MAX_ENTRIES = 2**16  # Keys, or tensors.
MAX_ARRAY_VALUES = 2**23  # In all the arrays together.
MAX_HEADER_BYTES = 2**28
VOCABULARY_KEYS = "tokenizer.ggml."  # How they begin.
STRING_LENGTH = struct.Struct("<Q")


class StoredArray:
    """One of a vocabulary's arrays. As lists they take up to 90 MB, so they stay in the file."""

    def __init__(self, path: Path, start: int, end: int, kind: int, count: int) -> None:
        self._path = path
        self._start = start
        self._end = end
        self._kind = kind
        self._count = count

    def __len__(self) -> int:
        return self._count

    def read(self) -> list[Any]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._start)
                data = file.read(self._end - self._start)
            return _decode_values(data, self._kind, self._count)
        except (OSError, OverflowError, struct.error):
            raise CheckpointError(f"{self._path} changed while it was being read") from None


def _decode_values(data: bytes, kind: int, count: int) -> list[Any]:
    if kind != STRING:
        return list(struct.unpack(f"<{count}{STRUCT_CODES[kind]}", data))
    strings = []
    length_at = STRING_LENGTH.unpack_from
    end = 0
    for _ in range(count):
        start = end + 8
        end = start + length_at(data, end)[0]
        strings.append(data[start:end].decode("utf-8", "replace"))
    return strings


class StoredTensor(NamedTuple):
    """Where a tensor's bytes lie in a GGUF file, and how they are coded."""

    path: Path
    start: int  # In the file.
    shape: tuple[int, ...]  # Rows first.
    type: GgmlType

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.type.block * self.type.block_bytes

    def row_bytes(self, first: int, end: int) -> NDArray[np.uint8]:
        row_size = self.size // self.shape[0]
        offset = self.start + first * row_size
        try:
            data = np.fromfile(self.path, np.uint8, (end - first) * row_size, offset=offset)
            return data.reshape(end - first, row_size)
        except (OSError, ValueError):
            raise CheckpointError(f"{self.path} changed while it was being read") from None


class _TensorInfo(NamedTuple):
    """A tensor as the header lists it, before it has been checked against the file."""

    offset: int  # From the start of the data, which follows the header.
    name: str
    shape: tuple[int, ...]
    type: int


class Header:
    """The `metadata` and `tensors` of one GGUF file, read and checked without any weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0
        self._array_values = 0  # How many have been read so far.
        try:
            self._data: mmap.mmap = memory.map_file(path)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        except ValueError:
            self._damaged("it is empty")
        with self._data:
            self._size = len(self._data)
            self._check_magic_and_version()
            tensor_count = self._read_count(MAX_ENTRIES)
            key_count = self._read_count(MAX_ENTRIES)
            self.metadata: dict[str, Any] = {}
            for _ in range(key_count):
                key = self._read_string()
                self.metadata[key] = self._read_value(key)
            infos = sorted(self._read_tensor_info() for _ in range(tensor_count))
        self.tensors = self._locate_tensors(infos)

    def _damaged(self, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.path} is truncated or damaged ({problem}); download it again")

    def _check_magic_and_version(self) -> None:
        start = self._data[: file_kinds.START_BYTES]
        file_kinds.refuse_other_kinds(self.path, start, file_kinds.GGUF)
        if self._read_bytes(4) != b"GGUF":
            raise CheckpointError(f"{self.path} is no GGUF file")
        version = self._read_scalar("I")
        if version not in (2, 3):
            kind = f"has GGUF version {version}" if version & 0xFFFF else "is big-endian"
            raise UnsupportedModelError(f"{self.path} {kind}; little-endian 2 and 3 are supported")

    def _skip(self, size: int) -> None:
        self._position += size
        if self._position > min(self._size, MAX_HEADER_BYTES):
            self._damaged("its header runs past its end")

    def _read_bytes(self, size: int) -> bytes:
        self._skip(size)
        return self._data[self._position - size : self._position]

    def _read_scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._read_bytes(struct.calcsize(code)))[0]

    def _read_count(self, limit: int) -> int:
        count = int(self._read_scalar("Q"))
        if count > limit:
            self._damaged(f"it claims {count:,} entries")
        return count

    def _read_string(self) -> str:
        length = int.from_bytes(self._read_bytes(8), "little")
        return self._read_bytes(length).decode(errors="replace")

    def _read_value(self, key: str) -> Any:
        kind = self._read_scalar("I")
        if kind != ARRAY:
            return self._read_values(kind, 1)[0]
        item_kind = self._read_scalar("I")
        count = self._read_count(MAX_ARRAY_VALUES - self._array_values)
        self._array_values += count
        if not key.startswith(VOCABULARY_KEYS):
            return self._read_values(item_kind, count)
        start = self._position
        self._skip_values(item_kind, count)
        return StoredArray(self.path, start, self._position, item_kind, count)

    def _read_values(self, kind: int, count: int) -> list[Any]:
        start = self._position
        self._skip_values(kind, count)
        return _decode_values(self._data[start : self._position], kind, count)

    def _skip_values(self, kind: int, count: int) -> None:
        if kind in STRUCT_CODES:
            self._skip(count * struct.calcsize(STRUCT_CODES[kind]))
            return
        if kind != STRING:
            self._damaged(f"a value has the type {kind}")
        data, length_at = self._data, STRING_LENGTH.unpack_from
        end = self._position
        try:
            for _ in range(count):  # Up to a million, so the loop holds nothing else.
                end += 8 + length_at(data, end)[0]
        except (OverflowError, struct.error):
            self._damaged("its header runs past its end")
        self._skip(end - self._position)

    def _read_tensor_info(self) -> _TensorInfo:
        name = self._read_string()[:200]
        rank = self._read_scalar("I")
        if not 1 <= rank <= 4:
            self._damaged(f"{name!r} has {rank} dimensions")
        lengths = [self._read_scalar("Q") for _ in range(rank)]
        shape = tuple(reversed(lengths))  # GGUF lists the columns first.
        kind = self._read_scalar("I")
        offset = self._read_scalar("Q")
        if kind not in TYPES:
            raise UnsupportedModelError(
                f"{self.path} stores {name!r} as {OTHER_TYPES.get(kind, f'type {kind}')}; "
                f"the supported types are {SUPPORTED}"
            )
        return _TensorInfo(offset, name, shape, kind)

    def _locate_tensors(self, infos: list[_TensorInfo]) -> dict[str, StoredTensor]:
        """Checks that each tensor fits before the next. `infos` is sorted by offset."""
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            self._damaged("its alignment is no power of two")
        data_start = -(-self._position // alignment) * alignment
        boundaries = [info.offset for info in infos] + [self._size - data_start]
        extents = [end - start for start, end in pairwise(boundaries)]  # With any padding.
        q2_0_type = self._resolve_q2_0(infos, extents, alignment)
        tensors = {}
        for (offset, name, shape, kind), extent in zip(infos, extents, strict=True):
            ggml_type = q2_0_type if kind == Q2_0 else TYPES[kind]
            stored = StoredTensor(self.path, data_start + offset, shape, ggml_type)
            if name in tensors or not all(shape) or shape[-1] % stored.type.block:
                self._damaged(f"{name!r} is repeated, or has the shape {shape}")
            if len(shape) == 1 and stored.type.decode:
                raise UnsupportedModelError(
                    f"{self.path} stores the vector {name!r} as {stored.type.name}"
                )
            if offset % alignment or stored.size > extent:
                self._damaged(f"{name!r} does not fit its place")
            tensors[name] = stored
        return tensors

    def _resolve_q2_0(
        self, infos: list[_TensorInfo], extents: list[int], alignment: int
    ) -> GgmlType:
        """Two types share Q2_0's number. Only the bytes that the tensors take tell them apart."""
        doubtful = [
            (info.shape, extent)
            for info, extent in zip(infos, extents, strict=True)
            if info.type == Q2_0
        ]

        def fits(candidate: GgmlType, shape: tuple[int, ...], extent: int) -> bool:
            padding = extent - StoredTensor(self.path, 0, shape, candidate).size
            return shape[-1] % candidate.block == 0 and 0 <= padding < alignment

        fitting = []
        for candidate in (TYPES[Q2_0], TYPES[PQ2_0]):
            if all(fits(candidate, shape, extent) for shape, extent in doubtful):
                fitting.append(candidate)
        if not fitting:
            self._damaged("its Q2_0 tensors fit blocks of neither 64 nor 128")
        if doubtful and len(fitting) > 1:
            raise UnsupportedModelError(
                f"{self.path} is ambiguous: its Q2_0 blocks may hold 64 or 128"
            )
        return fitting[0]
