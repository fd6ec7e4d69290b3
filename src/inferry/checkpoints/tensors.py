"""The tensors of a checkpoint's safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from inferry.checkpoints.folder import LFS_ADVICE, LFS_POINTER, Checkpoint
from inferry.core.errors import CheckpointError, UnsupportedModelError

FLOAT_TYPES = ("BF16", "F16", "F32")


class _Entry(NamedTuple):
    path: Path
    stored_as: str
    shape: tuple[int, ...]
    dtype: str


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    except SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(len(LFS_POINTER)) == LFS_POINTER.encode():
                raise CheckpointError(f"{path} {LFS_ADVICE}") from None
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}); download it again"
        ) from None


class Tensors:
    """Opening checks every file's header against its size. No weight is read until asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source = checkpoint.source
        self._paths = checkpoint.weight_paths()
        self._entries: dict[str, _Entry] = {}
        for path in self._paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    view = file.get_slice(name)
                    entry = _Entry(path, name, tuple(view.get_shape()), view.get_dtype())
                    self._entries[name] = entry
                    self._entries.setdefault(f"model.{name}", entry)  # As a bare decoder names it.

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def fingerprint(self) -> list[tuple[str, int, int, int]]:
        """Changes whenever the weights may have, also where a tool sets modification times."""
        stats = ((path.resolve(), path.stat()) for path in self._paths)
        return [
            (str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats
        ]

    def expect(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self._entries.get(name)
        if entry is None:
            raise CheckpointError(f"{self._source} lacks the tensor {name}")
        if entry.dtype not in FLOAT_TYPES:
            raise UnsupportedModelError(
                f"{entry.path} stores {name} as {entry.dtype}; bf16, f16 and f32 are supported"
            )
        if entry.shape != shape:
            raise CheckpointError(
                f"{entry.path} has {name} in the shape {entry.shape}, "
                f"and config.json implies {shape}"
            )

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        """Some rows of a tensor, flattened. The file is mapped only meanwhile, to spare memory."""
        import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16; a warm load never needs it)

        path, stored_as, _, _ = self._entries[name]
        with _open(path) as file:
            rows: NDArray[np.float32] = file.get_slice(stored_as)[start:stop].astype(np.float32)
        if not np.isfinite(rows).all():
            raise CheckpointError(f"{path} is damaged: {name} has values that are not finite")
        return rows.reshape(len(rows), -1) if rows.ndim > 2 else rows
