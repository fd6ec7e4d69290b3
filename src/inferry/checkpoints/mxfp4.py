"""MXFP4, in which 32 floats of four bits share a power of two; and gpt-oss's layout of it."""

import math
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints.coding import Coded, Format, dtype_of, unpack_bits
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError

BLOCK = 32
# The levels are twice the floats, so that they are integers, and the scales are halved to match.
LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
FORMAT = Format("codes", "bfloat16", bits=4, block=BLOCK, levels=LEVELS)
BLOCKS, SCALES = "_blocks", "_scales"


@cache
def _scale_table() -> NDArray[Any]:
    powers = 2.0 ** (np.arange(256) - 128)
    powers[255] = np.nan  # As the format defines it.
    return powers.astype(dtype_of(FORMAT.number))


def scales(exponents: NDArray[np.uint8]) -> NDArray[Any]:
    return _scale_table()[exponents]


def read_rows(codes: Tensor, exponents: Tensor, start: int, stop: int) -> Coded:
    """Rows of a matrix whose bytes each hold two neighbouring codes, as in safetensors."""
    pairs = np.asarray(codes.read(start, stop)).view(np.uint8).reshape(stop - start, -1)
    return Coded(
        unpack_bits(pairs, 4, 2).reshape(stop - start, -1),
        scales(np.asarray(exponents.read(start, stop))),
    )


def join_layers(tensors: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """NAME_blocks and NAME_scales become the stack NAME, [expert][row][column]."""
    joined = dict(tensors)
    names = {name.rpartition("_")[0] for name in tensors if name.endswith((BLOCKS, SCALES))}
    for name in sorted(names):
        codes = joined.pop(name + BLOCKS, None)
        exponents = joined.pop(name + SCALES, None)
        if not (codes and exponents):
            path = tensors[name + (BLOCKS if codes else SCALES)].path
            raise CheckpointError(f"{path} lacks the MXFP4 blocks or scales of {name}")
        if (
            not codes.type == exponents.type == "U8"
            or len(exponents.shape) != 3
            or not math.prod(exponents.shape)
            or codes.shape != (*exponents.shape, BLOCK // 2)
        ):
            raise CheckpointError(f"{codes.path} has {name} in a wrong shape or type for MXFP4")
        experts, rows, blocks = exponents.shape
        read = partial(read_rows, codes.as_matrix(), exponents.as_matrix())
        shape = (experts * rows, blocks * BLOCK)
        matrix = Tensor(codes.path, shape, "MXFP4", FORMAT, read, exponents.paths)
        joined[name] = matrix.as_stack(experts)
    return joined
