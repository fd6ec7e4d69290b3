"""Hugging Face's BitNet layers: ternary codes packed across rows, with one scale."""

from functools import partial
from typing import Any

import numpy as np

from inferry.checkpoints.coding import Coded, Format
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError, UnsupportedModelError

SCALE = ".weight_scale"
# The values that each setting may have. The first is its default.
SUPPORTED_SETTINGS = {
    "quantization_mode": ("offline",),
    "linear_class": ("bitlinear", "autobitlinear"),
}


def unsupported_feature(settings: dict[str, Any]) -> str | None:
    if settings.get("use_rms_norm"):
        return "BitNet's use_rms_norm"
    for key, allowed in SUPPORTED_SETTINGS.items():
        if settings.get(key, allowed[0]) not in allowed:
            return f"BitNet's {key} {settings[key]}"
    return None


def join_layers(tensors: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """Each layer's codes and scale become one tensor."""
    joined = dict(tensors)
    divides = settings.get("linear_class", "bitlinear") == "bitlinear"  # By its scale.
    for module in [name.removesuffix(SCALE) for name in tensors if name.endswith(SCALE)]:
        scale = joined.pop(module + SCALE)
        weight = joined.get(f"{module}.weight")
        if (
            not (weight and scale.format)
            or weight.type != "U8"
            or len(weight.shape) != 2
            or scale.shape not in ((), (1,))
        ):
            raise CheckpointError(f"{scale.path} has {module} in a wrong shape or type for BitNet")
        rows = 4 * weight.shape[0]
        columns = weight.shape[1]
        if columns % 32 or (not divides and f"{module}.bias" in tensors):
            raise UnsupportedModelError(
                f"{scale.path} has {module} with a scaled bias, "
                "or with columns that are no multiple of 32"
            )
        form = Format(
            "codes", "float32", bits=2, zero_point=1, block=columns, row_scaled_input=True
        )
        read = partial(_read, weight, scale, divides)
        joined[f"{module}.weight"] = Tensor(weight.path, (rows, columns), "BitNet", form, read)
    return joined


def _read(weight: Tensor, scale: Tensor, divides: bool, start: int, stop: int) -> Coded:
    """Bits 2i and 2i + 1 of a stored row belong to the same row of the ith quarter."""
    quarter = weight.shape[0]
    parts = []
    for index in range(start // quarter, -(-stop // quarter)):
        first = index * quarter
        stored = np.asarray(weight.read(max(0, start - first), min(quarter, stop - first)))
        parts.append((stored >> (2 * index)) & 3)
    with np.errstate(all="ignore"):  # The caller refuses what is not finite.
        value = np.asarray(scale.read(0, 1)).astype(np.float32)
        scales = np.full((stop - start, 1), 1 / value if divides else value, np.float32)
    return Coded(np.concatenate(parts), scales)
