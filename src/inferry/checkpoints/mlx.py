"""MLX's quantized layers: codes in uint32, with a scale and mostly a bias for each group."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints import mxfp4
from inferry.checkpoints.coding import Coded, Format
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError, UnsupportedModelError

# For each mode, its widths and its group sizes.
MODES = {
    "affine": ((1, 2, 3, 4, 5, 6, 8), (32, 64, 128, 256)),
    "mxfp4": ((4,), (mxfp4.BLOCK,)),
}
# The kernels have these widths only with sub-blocks, whose multipliers are then all 1.
SUB_BLOCKS = {3: 16, 6: 16}


def unsupported_feature(settings: dict[str, Any]) -> str | None:
    """A mode that we lack, whether it is the model's or one layer's."""
    tables = [settings, *(value for value in settings.values() if isinstance(value, dict))]
    for table in tables:
        mode = str(table.get("mode", "affine"))
        if mode not in MODES:
            return f"MLX's {mode:.50} mode"
    return None


def join_layers(tensors: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """Each layer's tensors become one. `settings` may hold a table for any layer."""
    joined = dict(tensors)
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        scales = joined.pop(f"{module}.scales")
        biases = joined.pop(f"{module}.biases", None)
        words = joined.get(f"{module}.weight")
        mode, bits, group = _settings_of(module, scales, settings)
        if mode == "mxfp4":
            factors_fit = scales.type == "U8" and not biases
        else:
            factors_fit = bool(scales.format and biases and biases.type == scales.type)
        if not (words and words.type == "U32" and factors_fit):
            raise CheckpointError(
                f"{scales.path} lacks the codes or biases of {module}, or has a wrong type"
            )
        if (
            len(scales.shape) not in (2, 3)
            or not all(scales.shape)
            or (biases and biases.shape != scales.shape)
            or words.shape != (*scales.shape[:-1], scales.shape[-1] * group * bits // 32)
        ):
            raise CheckpointError(
                f"{scales.path} has {module} in shapes that do not fit "
                f"{bits} bits in groups of {group}"
            )
        parts = [part for part in (words, scales, biases) if part]
        if len(words.shape) == 2:
            layer = _matrix(parts, mode, bits, group)
        else:
            matrices = [part.as_matrix() for part in parts]
            layer = _matrix(matrices, mode, bits, group).as_stack(words.shape[0])
        joined[f"{module}.weight"] = layer
    return joined


def _settings_of(module: str, scales: Tensor, settings: dict[str, Any]) -> tuple[str, int, int]:
    """A layer's mode, bits and group size."""
    overrides = settings.get(module)
    if isinstance(overrides, dict):  # As in MLX, a layer's own table does not inherit the mode.
        settings = settings | {"mode": "affine"} | overrides
    mode = str(settings.get("mode", "affine"))
    bits: Any = settings.get("bits")
    group: Any = settings.get("group_size")
    widths, group_sizes = MODES.get(mode, ((), ()))
    if bits not in widths or group not in group_sizes:
        raise UnsupportedModelError(
            f"{scales.path} has {module} in MLX's {mode} mode, with {bits!r} bits in groups of "
            f"{group!r}; supported are mxfp4, and affine with 1 to 6 or 8 bits in groups of 32, "
            "64, 128 or 256"
        )
    return mode, int(bits), int(group)


def _matrix(parts: list[Tensor], mode: str, bits: int, group: int) -> Tensor:
    words, scales = parts[:2]
    shape = (scales.shape[0], scales.shape[1] * group)
    paths = frozenset(part.path for part in parts)
    if mode == "mxfp4":
        read = partial(mxfp4.read_rows, words, scales)
        return Tensor(words.path, shape, "MLX MXFP4", mxfp4.FORMAT, read, paths)
    assert scales.format
    form = Format("codes", scales.format.number, bits, block=group, offsets=True)
    if bits in SUB_BLOCKS:
        form = form._replace(sub_block=SUB_BLOCKS[bits], nibbles=True)
    read = partial(_read_affine, parts, form)
    return Tensor(words.path, shape, f"MLX {bits}-bit", form, read, paths)


def _read_affine(parts: list[Tensor], form: Format, start: int, stop: int) -> Coded:
    words, scales, biases = (np.asarray(part.read(start, stop)) for part in parts)
    codes = _unpack_stream(words.view(np.uint8), form.bits)
    if not form.sub_block:
        return Coded(codes, scales, biases)
    ones = np.ones((len(codes), codes.shape[1] // form.sub_block), np.uint8)
    return Coded(codes, scales, biases, ones, ones)


def _unpack_stream(rows: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """A row's codes follow one another, lowest bits first, and may straddle two bytes."""
    runs = rows.reshape(-1, bits)  # So many bytes hold eight codes.
    codes = np.empty((len(runs), 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = runs[:, byte] >> shift
        if shift + bits > 8:
            code |= runs[:, byte + 1] << (8 - shift)
        codes[:, index] = code & (2**bits - 1)
    return codes.reshape(len(rows), -1)
