"""MLX's quantized layers: codes in uint32, with a scale and a bias for each group."""

from functools import partial
from typing import Any

import numpy as np

from inferry.checkpoints.coding import Coded, Format, unpack_bits
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError, UnsupportedModelError

BITS = (1, 2, 4, 8)
GROUP_SIZES = (32, 64, 128, 256)


def join_layers(tensors: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """Each layer's three tensors become one. `settings` may hold a table for any layer."""
    joined = dict(tensors)
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        overrides = settings.get(module)
        layer = settings | (overrides if isinstance(overrides, dict) else {})
        mode = layer.get("mode", "affine")
        bits = layer.get("bits")
        group = layer.get("group_size")
        scales = joined.pop(f"{module}.scales")
        if mode != "affine" or bits not in BITS or group not in GROUP_SIZES:
            raise UnsupportedModelError(
                f"{scales.path} has {module} in MLX's {mode} mode, with {bits} bits in groups of "
                f"{group}; supported is affine, with 1, 2, 4 or 8 bits in groups of 32 to 256"
            )
        bits, group = int(bits), int(group)
        weight = joined.get(f"{module}.weight")
        biases = joined.pop(f"{module}.biases", None)
        if (
            not (weight and biases and scales.format)
            or weight.type != "U32"
            or biases.type != scales.type
        ):
            raise CheckpointError(
                f"{scales.path} lacks the codes or biases of {module}, or has a wrong type"
            )
        shape = (*weight.shape[:-1], weight.shape[-1] * 32 // bits) if weight.shape else ()
        if (
            len(shape) != 2
            or shape[1] % group
            or not scales.shape == biases.shape == (shape[0], shape[1] // group)
        ):
            raise CheckpointError(
                f"{scales.path} has {module} in shapes that do not fit "
                f"{bits} bits in groups of {group}"
            )
        form = Format("codes", scales.format.number, bits, block=group, offsets=True)
        read = partial(_read, (weight, scales, biases), bits)
        joined[f"{module}.weight"] = Tensor(weight.path, shape, f"MLX {bits}-bit", form, read)
    return joined


def _read(parts: tuple[Tensor, ...], bits: int, start: int, stop: int) -> Coded:
    words, scales, biases = (np.asarray(part.read(start, stop)) for part in parts)
    codes = unpack_bits(words.view(np.uint8), bits, 2).reshape(len(words), -1)
    return Coded(codes, scales, biases)
