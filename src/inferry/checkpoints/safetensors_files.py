"""Reading safetensors files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from inferry.checkpoints.coding import Format, dtype_of
from inferry.checkpoints.folder import LFS_ADVICE, LFS_POINTER
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError

FLOATS = {
    "BF16": Format("floats", "bfloat16"),
    "F16": Format("floats", "float16"),
    "F32": Format("floats", "float32"),
}


@contextmanager
def opened(path: Path) -> Iterator[Any]:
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


def list_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors = {}
    for path in paths:
        with opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                view = file.get_slice(name)
                kind = view.get_dtype()
                read = partial(_read, path, name)
                tensors[name] = Tensor(path, tuple(view.get_shape()), kind, FLOATS.get(kind), read)
    return tensors


def _read(path: Path, name: str, start: int, stop: int) -> NDArray[Any]:
    """Some rows of a tensor. The file is mapped only meanwhile, to spare memory."""
    dtype_of("bfloat16")  # NumPy must know the type before safetensors asks for it.
    with opened(path) as file:
        view = file.get_slice(name)
        rows: NDArray[Any] = view[start:stop] if view.get_shape() else file.get_tensor(name)
    return rows
