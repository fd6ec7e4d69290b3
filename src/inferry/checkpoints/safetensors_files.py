"""Reading safetensors files."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from inferry.checkpoints import file_kinds
from inferry.checkpoints.coding import Format, dtype_of
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError, UnsupportedModelError

FLOATS = {
    "BF16": Format("floats", "bfloat16"),
    "F16": Format("floats", "float16"),
    "F32": Format("floats", "float32"),
}
NUMPY_TYPES = {
    "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64",
    "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu", "BOOL": "bool",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
}  # fmt: skip


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    except SafetensorError as error:
        file_kinds.refuse_other_kinds(path, file_kinds.read_start(path), file_kinds.SAFETENSORS)
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}); download it again"
        ) from None


class _Entry(msgspec.Struct):
    """A tensor in a file's header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # From the end of the header.


def list_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors = {}
    for path in paths:
        # The library checks the header against the file. It gives NumPy no 8-bit floats, and no
        # part of a tensor without a copy, so we read the values ourselves.
        with opened(path) as file, path.open("rb") as raw:
            header_size = int.from_bytes(raw.read(8), "little")
            try:
                header = msgspec.json.decode(raw.read(header_size))
                entries = {name: msgspec.convert(header[name], _Entry) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            except (msgspec.DecodeError, KeyError) as error:
                raise CheckpointError(f"{path} has a damaged header ({error})") from None
        for name, entry in entries.items():
            start = 8 + header_size + entry.data_offsets[0]
            tensors[name] = _tensor(path, start, entry.dtype, entry.shape)
    return tensors


def _tensor(path: Path, offset: int, kind: str, shape: tuple[int, ...]) -> Tensor:
    # It may be a stack of experts, of which single rows are read.
    is_stack = len(shape) >= 3 and all(shape)
    merged = (shape[0] * shape[1], *shape[2:]) if is_stack else shape
    read = partial(_read, path, offset, kind, merged)
    tensor = Tensor(path, merged, kind, FLOATS.get(kind), read)
    return tensor.as_stack(shape[0]) if is_stack else tensor


def _read(
    path: Path, offset: int, kind: str, shape: tuple[int, ...], start: int, stop: int
) -> NDArray[Any]:
    """Some rows of a tensor. They are mapped only while they are in use, to spare memory."""
    if kind not in NUMPY_TYPES:
        raise UnsupportedModelError(
            f"{path} has a tensor of the type {kind}, which is not supported"
        )
    dtype = dtype_of(NUMPY_TYPES[kind])
    if shape:
        offset += start * math.prod(shape[1:]) * dtype.itemsize
        shape = (len(range(shape[0])[start:stop]), *shape[1:])
    if not all(shape):
        return np.empty(shape, dtype)
    try:
        data = np.memmap(path, np.uint8, "c", offset, math.prod(shape) * dtype.itemsize)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    except ValueError:
        raise CheckpointError(f"{path} changed while it was being read") from None
    return np.asarray(data).view(dtype).reshape(shape)
