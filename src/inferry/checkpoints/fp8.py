"""FP8 checkpoints: 8-bit floats with a scale for each block, or each matrix, read as floats."""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints.coding import Format, dtype_of
from inferry.checkpoints.tensors import Tensor, stack
from inferry.core.errors import CheckpointError

SCALES = "_scale_inv"  # After the name of its weight. Despite the name, it multiplies.
INPUT_SCALES = ("activation_scale", ".input_scale")  # Unused, as we round no input to FP8.
DEFAULT_BLOCK = [128, 128]
FORMAT = Format("floats", "bfloat16")  # What the weights are kept as, where no type is asked for.


def join_layers(tensors: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """Each matrix, or stack of matrices, becomes one tensor with its scales.

    Other layouts under this method's name are left as they are, with no format that we run.
    """
    joined = {name: each for name, each in tensors.items() if not name.endswith(INPUT_SCALES)}
    for name in [name.removesuffix(SCALES) for name in tensors if name.endswith(SCALES)]:
        scales = joined.pop(name + SCALES)
        weight = joined.get(name)
        if not weight or weight.format or len(weight.shape) not in (2, 3) or not all(weight.shape):
            raise CheckpointError(f"{scales.path} has scales for {name}, which is no FP8 matrix")
        if weight.type != "F8_E4M3" or not scales.format:
            continue
        block = _block_of(name, weight, scales, settings.get("weight_block_size", DEFAULT_BLOCK))
        if len(weight.shape) == 2:
            joined[name] = _matrix(weight, scales, block)
            continue
        experts = weight.unstacked()
        matrices = [
            _matrix(expert, scales.rows(index, index + 1), block)
            for index, expert in enumerate(experts)
        ]
        joined[name] = stack(matrices).as_stack(len(experts))
    return joined


def _block_of(name: str, weight: Tensor, scales: Tensor, declared: Any) -> tuple[int, int]:
    """The rows and columns that share a scale. The last blocks of a matrix may be smaller."""
    *experts, rows, columns = weight.shape
    if list(scales.shape) in (experts, [*experts, 1], [*experts, 1, 1]):
        return rows, columns
    match declared:
        case [int(height), int(width)] if height > 0 and width > 0:
            if scales.shape == (*experts, -(-rows // height), -(-columns // width)):
                return min(height, rows), min(width, columns)
    raise CheckpointError(
        f"{scales.path} has FP8 scales in the shape {scales.shape} for {name}, which has the shape "
        f"{weight.shape} and a weight_block_size of {declared!s:.50}"
    )


def _matrix(weight: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    read = partial(_read, weight, scales, block)
    return Tensor(weight.path, weight.shape, "FP8", FORMAT, read, scales.paths)


@cache
def _values() -> NDArray[np.float32]:
    """What each byte stands for. Looking it up is faster than converting it."""
    return np.arange(256, dtype=np.uint8).view(dtype_of("float8_e4m3fn")).astype(np.float32)


def _read(
    weight: Tensor, scales: Tensor, block: tuple[int, int], start: int, stop: int
) -> NDArray[np.float32]:
    height, width = block
    columns = weight.shape[1]
    values = _values().take(np.asarray(weight.read(start, stop)).view(np.uint8))
    all_scales = np.asarray(scales.read(0, scales.shape[0] if scales.shape else 1))
    of_rows = all_scales.reshape(-1, -(-columns // width))[np.arange(start, stop) // height]
    with np.errstate(all="ignore"):  # The caller refuses what is not finite.
        values *= np.repeat(of_rows.astype(np.float32), width, axis=1)[:, :columns]
    return values
