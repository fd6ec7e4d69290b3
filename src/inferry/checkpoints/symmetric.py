"""Ternary and ±1 weights that MLX's form spells with biases, which cost a second product."""

from functools import partial

import numpy as np

from inferry.checkpoints.coding import Coded
from inferry.checkpoints.tensors import Tensor


def drop_offsets(joined: dict[str, Tensor], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives such layers a zero point instead. No weight changes its value."""
    result = dict(joined)
    for name, tensor in joined.items():
        if not (tensor.format and tensor.format.offsets and tensor.format.bits <= 2):
            continue
        module = name.removesuffix(".weight")
        rows = tensor.shape[0]
        scales = np.asarray(stored[f"{module}.scales"].read(0, rows), np.float32)
        biases = np.asarray(stored[f"{module}.biases"].read(0, rows), np.float32)
        # Code 0 stands for -1. The next stands for +1 at one bit, and for 0 at two.
        step = 2 if tensor.format.bits == 1 else 1
        if np.array_equal(scales, -step * biases):
            form = tensor.format._replace(zero_point=1, offsets=False)
            result[name] = tensor._replace(format=form, read=partial(_read, tensor))
    return result


def _read(tensor: Tensor, start: int, stop: int) -> Coded:
    coded = tensor.read(start, stop)
    assert isinstance(coded, Coded)
    assert coded.offsets is not None
    return Coded(coded.codes, -coded.offsets)
