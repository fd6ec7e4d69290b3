"""A checkpoint's tensors, whatever kind of file holds them."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints.coding import Coded, Format
from inferry.core.errors import CheckpointError, UnsupportedModelError

OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # Of a norm, in the first BERT checkpoints.


RowNumbers = NDArray[np.int64]
Rows = NDArray[Any] | Coded
ReadRows = Callable[[int, int], Rows]  # From a start to a stop.


class Rotation(NamedTuple):
    """Weights that are stored for a rotated input: Hadamard(input[order] * signs), block by block.

    An embedding's rows are stored rotated themselves.
    """

    block: int
    signs: tuple[int, ...]  # One for each column.
    order: tuple[int, ...] = ()  # Empty if the columns keep their places.


class Tensor(NamedTuple):
    """One tensor in a file, of which any rows can be read.

    `read` counts along the first axis. A stack of matrices, [expert][row][column], therefore gives
    whole experts (if they are quantized, as the rows of one `Coded`), and `as_matrix` is the way to
    read less. The methods that give a tensor are views: they read nothing until they are read.
    """

    path: Path
    shape: tuple[int, ...]
    type: str  # As its file names it.
    format: Format | None  # None for a type that we cannot run.
    read: ReadRows
    other_paths: frozenset[Path] = frozenset()  # If it is joined from tensors of several files.
    rotation: Rotation | None = None

    @property
    def paths(self) -> frozenset[Path]:
        return self.other_paths | {self.path}

    def read_vector(self) -> NDArray[np.float32]:
        return np.asarray(self.read(0, self.shape[0]), np.float32)

    def reordered(self, stored_rows: Callable[[RowNumbers], RowNumbers]) -> "Tensor":
        """The same rows in another order. `stored_rows` says where in the file each one is."""

        def read(start: int, stop: int) -> Rows:
            wanted = stored_rows(np.arange(start, stop))
            first = int(wanted.min())
            count = int(wanted.max()) + 1 - first
            rows = self.read(first, first + count)
            if isinstance(rows, Coded):
                places = np.arange(len(rows.codes)).reshape(count, -1)  # Several, in a stack.
                return rows.take(places[wanted - first].reshape(-1))
            return rows[wanted - first]

        return self._replace(read=read)

    def mapped(self, function: Callable[[NDArray[np.float32]], NDArray[np.float32]]) -> "Tensor":
        """A tensor of floats with a function applied to each of its values."""

        def read(start: int, stop: int) -> NDArray[np.float32]:
            return function(np.asarray(self.read(start, stop), np.float32))

        return self._replace(read=read)

    def rows(self, start: int, stop: int, step: int = 1) -> "Tensor":
        """A slice along the first axis, such as the keys' rows of a fused projection."""
        if not self.shape or not 0 <= start < stop <= self.shape[0]:
            raise self._misshapen(f"at least {stop} rows")
        chosen = range(start, stop, step)
        if step == 1:
            view = self._replace(read=lambda low, high: self.read(start + low, start + high))
        else:
            view = self.reordered(lambda rows: start + rows * step)
        return view._replace(shape=(len(chosen), *self.shape[1:]))

    def as_stack(self, count: int) -> "Tensor":
        """A matrix's rows, or a vector's values, as so many equal parts. It undoes `as_matrix`."""
        if not self.shape or count < 1 or self.shape[0] % count:
            raise self._misshapen(f"rows for {count} experts")
        shape = (count, self.shape[0] // count, *self.shape[1:])
        return self._replace(shape=shape, read=_StackReader(self.read, shape))

    def as_matrix(self) -> "Tensor":
        """A stack of matrices as one matrix, with each expert's rows after the last one's."""
        if len(self.shape) < 3:
            raise self._misshapen("a stack of matrices")
        return self._merge_first_axes()

    def as_vector(self) -> "Tensor":
        """A stack of vectors, such as the experts' biases, as one vector."""
        if len(self.shape) != 2 or self._is_quantized:
            raise self._misshapen("a stack of float vectors")
        return self._merge_first_axes()

    def unstacked(self) -> list["Tensor"]:
        """Each matrix of a stack of matrices, or each vector of a stack of vectors."""
        merged = self.as_vector() if len(self.shape) == 2 else self.as_matrix()
        count, rows = self.shape[:2]
        return [merged.rows(index * rows, (index + 1) * rows) for index in range(count)]

    def rows_of_each(self, start: int, stop: int, step: int = 1) -> "Tensor":
        """A stack with this slice of each expert's rows, such as the gates of a fused gate-up."""
        parts = [expert.rows(start, stop, step) for expert in self.unstacked()]
        return stack(parts).as_stack(len(parts))

    def transposed_experts(self) -> "Tensor":
        """Floats that are stored [expert][column][row], as [expert][row][column]."""
        if len(self.shape) != 3 or self._is_quantized:
            raise self._misshapen("a stack of float matrices")
        matrices = [_transposed(expert) for expert in self.unstacked()]
        return stack(matrices).as_stack(len(matrices))

    @property
    def _is_quantized(self) -> bool:
        return self.format is not None and self.format.coding == "codes"

    def _merge_first_axes(self) -> "Tensor":
        if not all(self.shape):
            raise self._misshapen("some values")
        count, rows, *columns = self.shape
        shape = (count * rows, *columns)
        if isinstance(self.read, _StackReader) and self.read.shape == self.shape:
            return self._replace(shape=shape, read=self.read.read_rows)

        def read(start: int, stop: int) -> Rows:
            """Only whole experts can be read, so these rows are cut from them."""
            first, skipped = divmod(start, rows)
            experts = self.read(first, -(-stop // rows))
            wanted = np.arange(skipped, skipped + stop - start)
            if isinstance(experts, Coded):
                return experts.take(wanted)
            return experts.reshape(-1, *columns)[wanted]

        return self._replace(shape=shape, read=read)

    def _misshapen(self, expected: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} has a {self.type} tensor in the shape {self.shape}, "
            f"where its configuration implies {expected}"
        )


@dataclass(frozen=True)
class _StackReader:
    """Reads a stack's experts through a reader of single rows, which `as_matrix` takes back."""

    read_rows: ReadRows
    shape: tuple[int, ...]

    def __call__(self, start: int, stop: int) -> Rows:
        rows = self.read_rows(start * self.shape[1], stop * self.shape[1])
        return rows if isinstance(rows, Coded) else rows.reshape(-1, *self.shape[1:])


def _transposed(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape

    def read(start: int, stop: int) -> Rows:
        # Safetensors are mapped, so only the columns that are taken are touched.
        return np.ascontiguousarray(np.asarray(matrix.read(0, rows))[:, start:stop].T)

    return matrix._replace(shape=(columns, rows), read=read)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Several matrices as one, each one's rows after the last one's; or several vectors as one."""
    first = parts[0]
    for part in parts:
        if not part.shape or part.shape[1:] != first.shape[1:]:
            raise CheckpointError(
                f"{part.path} has tensors that belong together in the shapes "
                f"{first.shape} and {part.shape}"
            )
        if part.format != first.format:
            raise UnsupportedModelError(
                f"{part.path} stores tensors that belong together as {first.type} and {part.type}"
            )
    starts = list(accumulate((part.shape[0] for part in parts), initial=0))

    def read(start: int, stop: int) -> Rows:
        pieces: list[Any] = []
        index = bisect_right(starts, start) - 1
        while starts[index] < stop:
            low, high = max(start, starts[index]), min(stop, starts[index + 1])
            pieces.append(parts[index].read(low - starts[index], high - starts[index]))
            index += 1
        if len(pieces) == 1:
            only: Rows = pieces[0]
            return only
        return Coded.join(pieces) if isinstance(pieces[0], Coded) else np.concatenate(pieces)

    paths = frozenset().union(*(part.paths for part in parts))
    return first._replace(shape=(starts[-1], *first.shape[1:]), read=read, other_paths=paths)


class Tensors:
    """A model's tensors by name.

    Their readers have checked every header against its file. No weight is read until asked for.
    """

    def __init__(self, source: str, tensors: dict[str, Tensor]) -> None:
        self.source = source
        self.stored = tensors
        self._expected: set[str] = set()
        # A tensor also goes by its usual name. A decoder that was saved bare lacks the prefix.
        self._named = {f"model.{name}": tensor for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            module, _, last = name.rpartition(".")
            if last in OLD_NAMES:
                self._named[f"{module}.{OLD_NAMES[last]}"] = tensor
        self._named |= tensors

    def __contains__(self, name: str) -> bool:
        return name in self._named

    def count(self) -> int:
        """The number of values in all the tensors."""
        return sum(math.prod(tensor.shape) for tensor in self.stored.values())

    def quantized_types(self) -> list[str]:
        """The names of its quantized types, the commonest first."""
        types = [each.type for each in self.stored.values() if each.format and each.format.bits]
        return sorted(set(types), key=lambda name: (-types.count(name), name))

    def fingerprint(self) -> list[tuple[str, int, int, int]]:
        """Changes whenever the weights may have, also where a tool sets modification times."""
        files = []
        for path in sorted({path for tensor in self.stored.values() for path in tensor.paths}):
            stat = path.stat()
            files.append((str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return files

    def _find(self, name: str) -> Tensor:
        if name not in self._named:
            raise CheckpointError(f"{self.source} lacks the tensor {name}")
        return self._named[name]

    def format_of(self, name: str) -> Format:
        tensor = self._find(name)
        if tensor.format is None:
            raise UnsupportedModelError(
                f"{tensor.path} stores {name} as {tensor.type}; bf16, f16 and f32 are supported"
            )
        return tensor.format

    def rotation_of(self, name: str) -> Rotation | None:
        return self._find(name).rotation

    def unexpected(self) -> list[str]:
        """The tensors that `expect` has not been asked about."""
        return [name for name in self.stored if name not in self._expected]

    def expect(self, name: str, shape: tuple[int, ...], *, ignoring_ones: bool = False) -> None:
        """Checks a tensor's type and shape. Files differ in a convolution's axes of length 1."""
        self.format_of(name)
        self._expected.add(name)
        tensor = self._find(name)
        found = tensor.shape
        if ignoring_ones:
            found = found[:1] + tuple(length for length in found[1:] if length != 1)
        if found != shape:
            raise CheckpointError(
                f"{tensor.path} has {name} in the shape {tensor.shape}, "
                f"and its configuration implies {shape}"
            )

    def read(
        self, name: str, start: int, stop: int, *, stacked: bool = False
    ) -> NDArray[np.float32]:
        """Some rows of a tensor as floats, flattened. A stack's are counted through all of it."""
        form = self.format_of(name)
        if form.coding == "codes":
            coded = self.read_coded(name, start, stop, stacked=stacked)
            return coded.values(form).reshape(stop - start, -1)
        stored = self._read(name, start, stop, stacked)
        assert not isinstance(stored, Coded)
        rows = self._to_finite_floats(name, stored)
        return rows.reshape(len(rows), -1) if rows.ndim > 2 else rows

    def read_coded(self, name: str, start: int, stop: int, *, stacked: bool = False) -> Coded:
        coded = self._read(name, start, stop, stacked)
        assert isinstance(coded, Coded)
        for factors in (coded.scales, coded.offsets):
            if factors is not None:
                self._to_finite_floats(name, factors)
        return coded

    def _read(self, name: str, start: int, stop: int, stacked: bool) -> Rows:
        tensor = self._find(name)
        if stacked:
            tensor = tensor.as_vector() if len(tensor.shape) == 2 else tensor.as_matrix()
        return tensor.read(start, stop)

    def _to_finite_floats(self, name: str, values: NDArray[Any]) -> NDArray[np.float32]:
        with np.errstate(invalid="ignore"):
            floats = values.astype(np.float32)
        if not np.isfinite(floats).all():
            path = self._find(name).path
            raise CheckpointError(f"{path} is damaged: {name} has values that are not finite")
        return floats
