"""A checkpoint's tensors, whatever kind of file holds them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints.coding import Coded, Format
from inferry.core.errors import CheckpointError, UnsupportedModelError

OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # Of a norm, in the first BERT checkpoints.


RowNumbers = NDArray[np.int64]


class Tensor(NamedTuple):
    """One tensor in a file, of which any rows can be read."""

    path: Path
    shape: tuple[int, ...]
    type: str  # As its file names it.
    format: Format | None  # None for a type that we cannot run.
    read: Callable[[int, int], NDArray[Any] | Coded]  # The rows from a start to a stop.

    def read_vector(self) -> NDArray[np.float32]:
        return np.asarray(self.read(0, self.shape[0]), np.float32)

    def reordered(self, stored_rows: Callable[[RowNumbers], RowNumbers]) -> "Tensor":
        """The same rows in another order. `stored_rows` says where in the file each one is."""

        def read(start: int, stop: int) -> NDArray[Any] | Coded:
            wanted = stored_rows(np.arange(start, stop))
            first = int(wanted.min())
            rows = self.read(first, int(wanted.max()) + 1)
            if isinstance(rows, Coded):
                return rows.take(wanted - first)
            return rows[wanted - first]

        return self._replace(read=read)

    def mapped(self, function: Callable[[NDArray[np.float32]], NDArray[np.float32]]) -> "Tensor":
        """A vector with a function applied to each of its values."""

        def read(start: int, stop: int) -> NDArray[np.float32]:
            return function(np.asarray(self.read(start, stop), np.float32))

        return self._replace(read=read)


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
        for path in sorted({tensor.path for tensor in self.stored.values()}):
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

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        """Some rows of a tensor as floats, flattened."""
        form = self.format_of(name)
        if form.coding == "codes":
            return self.read_coded(name, start, stop).values(form)
        stored = self._find(name).read(start, stop)
        assert not isinstance(stored, Coded)
        rows = self._to_finite_floats(name, stored)
        return rows.reshape(len(rows), -1) if rows.ndim > 2 else rows

    def read_coded(self, name: str, start: int, stop: int) -> Coded:
        coded = self._find(name).read(start, stop)
        assert isinstance(coded, Coded)
        for factors in (coded.scales, coded.offsets):
            if factors is not None:
                self._to_finite_floats(name, factors)
        return coded

    def _to_finite_floats(self, name: str, values: NDArray[Any]) -> NDArray[np.float32]:
        with np.errstate(invalid="ignore"):
            floats = values.astype(np.float32)
        if not np.isfinite(floats).all():
            path = self._find(name).path
            raise CheckpointError(f"{path} is damaged: {name} has values that are not finite")
        return floats
