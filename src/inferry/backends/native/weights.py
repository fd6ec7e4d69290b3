"""Which tensors a plan needs, where each lies in the packed bytes, and how it gets there."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from inferry import _native
from inferry.backends.native import panels
from inferry.backends.native.panels import Bytes, Floats, padded
from inferry.checkpoints.coding import Coded, Format
from inferry.checkpoints.tensors import Tensors
from inferry.core.errors import UnsupportedModelError

ALIGNMENT = 64
# Packing works on about this many weights at a time, so that it needs little memory.
BATCH_WEIGHTS = 2**20
LARGEST_FLOAT16 = float(np.finfo(np.float16).max)

# Gives some rows of a tensor as several arrays, any of which may be absent.
Read = Callable[[str, int, int], Sequence[Any]]
# Packs rows, given each column's importance, into their values and their scales.
PackRows = Callable[[Floats, Floats, Format], tuple[Bytes, Bytes]]


class InputGain(NamedTuple):
    """The weight of a norm that scales a matrix's input."""

    name: str
    offset: float  # Added to each of its values.


@dataclass(frozen=True)
class Weight:
    """Tensors whose rows are stacked into one matrix, or into one vector of floats."""

    parts: tuple[tuple[str, int], ...]  # Each tensor's name and rows.
    columns: int | None = None  # None for a vector.
    format: Format = panels.F32
    copied: bool = False  # Whether the checkpoint has it in this format already.
    gated: bool = False  # Two parts, a gate and an up projection, which are interleaved.
    input_gain: InputGain | None = None
    # If the tensors are stacks, with so many rows for each expert. The whole of the first expert
    # then comes before the second.
    experts: int | None = None

    @property
    def rows(self) -> int:
        return (self.experts or 1) * self._rows_of_each

    @property
    def _rows_of_each(self) -> int:
        if self.gated:
            return 2 * padded(self.parts[0][1])
        total = sum(rows for _, rows in self.parts)
        return padded(total)

    @property
    def sizes(self) -> tuple[int, int]:
        """The bytes of the values, and of the scales."""
        if self.columns is None:
            return self.rows * 4, 0
        return panels.native_format(self.format).sizes(self.rows, padded(self.columns))

    def read(self, tensors: Tensors, start: int, stop: int) -> Floats:
        """Whole panels of the stacked rows, padded with zeros."""

        def read_floats(name: str, low: int, high: int) -> list[Floats]:
            values = tensors.read(name, low, high, stacked=bool(self.experts))
            if self.format == panels.F16 and np.abs(values).max() > LARGEST_FLOAT16:
                raise UnsupportedModelError(f"{name} overflows float16; use --quant f32 or q8")
            if self.columns:
                values = panels.pad(values, high - low, padded(self.columns))
            return [values]

        floats: Floats = self._gather(read_floats, start, stop)[0]
        return floats

    def read_coded(self, tensors: Tensors, start: int, stop: int) -> Coded:
        read = partial(tensors.read_coded, stacked=bool(self.experts))
        return Coded(*self._gather(read, start, stop))

    def _gather(self, read: Read, start: int, stop: int) -> list[Any]:
        size = self._rows_of_each
        pieces = []
        for expert in range(start // size, -(-stop // size)):
            low = max(start - expert * size, 0)
            high = min(stop - expert * size, size)
            pieces.append(self._gather_one(read, expert, low, high))
        return _join(pieces, stop - start)

    def _gather_one(self, read: Read, expert: int, start: int, stop: int) -> list[Any]:
        if not self.gated:
            return _stack(read, self.parts, expert, start, stop)
        gate_part, up_part = self.parts
        gate_arrays = _stack(read, [gate_part], expert, start // 2, stop // 2)
        up_arrays = _stack(read, [up_part], expert, start // 2, stop // 2)
        return [
            None if gate is None else panels.interleave(gate, up)
            for gate, up in zip(gate_arrays, up_arrays, strict=True)
        ]


def _stack(
    read: Read, parts: Iterable[tuple[str, int]], expert: int, start: int, stop: int
) -> list[Any]:
    """Some of one expert's rows of the tensors, one after another."""
    pieces = []
    first = 0
    for name, rows in parts:
        low = max(start - first, 0)
        high = min(stop - first, rows)
        if low < high:
            pieces.append(read(name, expert * rows + low, expert * rows + high))
        first += rows
    return _join(pieces, stop - start)


def _join(pieces: Sequence[Sequence[Any]], rows: int) -> list[Any]:
    """Each array of the pieces joined, and padded with zeros to so many rows."""
    joined: list[Any] = []
    for arrays in zip(*pieces, strict=True):
        if arrays[0] is None:
            joined.append(None)
        else:
            whole = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
            joined.append(panels.pad(whole, rows, *whole.shape[1:]))
    return joined


class Layout:
    """Weights one after another, each as its values and then its scales."""

    def __init__(self, weights: Iterable[Weight], tables: Iterable[Weight] = ()) -> None:
        """`tables` are those among them whose rows are only looked up."""
        self.offsets: dict[Weight, int] = {}
        self.size = 0
        for weight in weights:
            self.offsets[weight] = self.size
            self.size += -(-sum(weight.sizes) // ALIGNMENT) * ALIGNMENT
        self.sparse = [
            range(self.offsets[table], self.offsets[table] + sum(table.sizes)) for table in tables
        ]

    def vector(self, packed: Bytes, weight: Weight) -> Floats:
        start = self.offsets[weight]
        return packed[start : start + weight.sizes[0]].view(np.float32)

    def matrix(self, packed: Bytes, weight: Weight) -> _native.Matrix:
        start = self.offsets[weight]
        values, scales = weight.sizes
        return _native.Matrix(
            panels.native_format(weight.format),
            weight.rows,
            padded(weight.columns or 0),
            packed[start : start + values],
            packed[start + values : start + values + scales],
        )

    def pack(self, tensors: Tensors, pack_rows: PackRows) -> Iterator[Bytes]:
        """All the packed bytes in order, a few megabytes at a time."""
        for weight in self.offsets:
            if weight.columns is None:
                yield weight.read(tensors, 0, weight.rows).view(np.uint8)
            else:
                yield from _pack_matrix(weight, weight.columns, tensors, pack_rows)
            yield np.zeros(-sum(weight.sizes) % ALIGNMENT, np.uint8)


def _pack_matrix(
    weight: Weight, columns: int, tensors: Tensors, pack_rows: PackRows
) -> Iterator[Bytes]:
    """A matrix's values, a batch of rows at a time, and then all of its scales."""
    importance = _importance(weight, columns, tensors)
    batch_rows = 2 * padded(max(1, BATCH_WEIGHTS // 2 // columns))  # Whole panels of gate and up.
    all_scales = []
    for start in range(0, weight.rows, batch_rows):
        stop = min(start + batch_rows, weight.rows)
        if weight.copied:
            coded = weight.read_coded(tensors, start, stop)
            values, scales = panels.pack_coded(coded, weight.format)
        else:
            rows = weight.read(tensors, start, stop)
            values, scales = pack_rows(rows, importance, weight.format)
        all_scales.append(scales)
        yield values
    yield from all_scales


def _importance(weight: Weight, columns: int, tensors: Tensors) -> Floats:
    """How much an error in each column matters: a norm's gain says how large its input runs."""
    importance = np.ones(padded(columns), np.float32)
    if weight.input_gain:
        gain = tensors.read(weight.input_gain.name, 0, columns) + weight.input_gain.offset
        squares = np.square(gain, dtype=np.float64)
        importance[:columns] += squares / (squares.mean() or 1) * 4
    return importance
