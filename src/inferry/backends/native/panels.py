"""The kernels' weight layout, which native/kernels.h defines: rows of floats in, panels out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry import _native
from inferry._native import GROUP, PANEL
from inferry.checkpoints.coding import Coded, Format, dtype_of

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

F16 = Format("floats", "float16")
F32 = Format("floats", "float32")
WORDS = Format("words")
Q4 = Format("codes", bits=4, zero_point=8, block=GROUP)
Q8 = Format("codes", bits=8, zero_point=128, block=GROUP)
LOW_BITS = {3: 2, 5: 4, 6: 4}  # Codes of these sizes lie in two planes, with so many in the first.


def padded(size: int) -> int:
    """The size, rounded up to whole panels."""
    return -(-size // PANEL) * PANEL


def empty_rows(rows: int, width: int) -> Floats:
    """An array for a plan to write."""
    return np.empty((rows, padded(width)), np.float32)


def pad(array: NDArray[Any], *shape: int) -> NDArray[Any]:
    """The array, filled up with zeros to this shape."""
    if array.shape == shape:
        return array
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


def native_format(form: Format) -> _native.Format:
    return _native.Format(_native.Coding[form.coding], _native.Number[form.number], *form[2:])


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Pairs 16 gate rows with their 16 up rows, so that one panel gives 16 finished outputs."""
    halves = [rows.reshape(-1, PANEL // 2, *rows.shape[1:]) for rows in (gate, up)]
    return np.stack(halves, axis=1).reshape(-1, *gate.shape[1:])


def _as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).view(np.uint8).reshape(-1)


def pack_columns(values: NDArray[Any]) -> Bytes:
    """[row][column] to [panel][column][row]: the layout of float weights, and of scales."""
    return _as_bytes(values.reshape(-1, PANEL, values.shape[1]).transpose(0, 2, 1))


def _plane(steps: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    """[row][group][step] to [row][group][bits], in which steps share their bytes."""
    shared = steps.reshape(*steps.shape[:2], bits, -1)
    merged = shared[..., 0].copy()
    for step in range(1, 8 // bits):
        merged |= shared[..., step] << (step * bits)
    return merged


def pack_codes(codes: Bytes, bits: int) -> Bytes:
    """[row][column] codes, a byte each, to panels."""
    steps = np.ascontiguousarray(codes).view(np.uint32).reshape(len(codes), -1, GROUP // 4)
    if bits in LOW_BITS:
        low = LOW_BITS[bits]
        mask: Any = np.uint32(0x01010101 * (2**low - 1))
        low_plane = _plane(steps & mask, low)
        high_plane = _plane((steps & ~mask) >> low, bits - low)
        planes = np.concatenate([low_plane, high_plane], 2)
    else:
        planes = _plane(steps, bits)
    return pack_columns(planes.reshape(len(codes), -1))


def pack_coded(coded: Coded, form: Format) -> tuple[Bytes, Bytes]:
    """The codes of whole panels, and their blocks of scales."""
    rows, blocks = coded.scales.shape
    fields = [coded.scales]
    if coded.offsets is not None:
        fields.append(coded.offsets)
    both = (coded.scale_multipliers, coded.offset_multipliers)
    multipliers = [each for each in both if each is not None]
    if form.nibbles:  # The two share one signed byte.
        multipliers = [(multipliers[0] | multipliers[1] << 4) ^ 128]
    if multipliers:
        fields.append(np.stack(multipliers, 2).astype(np.int8).reshape(rows, -1))
    by_block = [pack_columns(field).reshape(rows // PANEL * blocks, -1) for field in fields]
    return pack_codes(coded.codes, form.bits), np.concatenate(by_block, 1).reshape(-1)


def quantize(
    rows: Floats, importance: Floats, bits: int, instruction_set: str, pool: _native.Pool
) -> Coded:
    codes = np.empty(rows.shape, np.uint8)
    scales = np.empty((len(rows), rows.shape[1] // GROUP), np.float16)
    _native.quantize(instruction_set, pool, rows, importance, bits, codes, scales.view(np.uint16))
    return Coded(codes, scales)


def pack(
    rows: Floats, importance: Floats, form: Format, instruction_set: str, pool: _native.Pool
) -> tuple[Bytes, Bytes]:
    """The weights and the scales of whole panels."""
    if form.coding == "floats":
        return pack_columns(rows.astype(dtype_of(form.number), copy=False)), np.empty(0, np.uint8)
    if form.coding == "words":
        words = np.empty(rows.shape, np.int16)
        scales = np.empty(len(rows), np.float32)
        _native.quantize_words(instruction_set, rows, words, scales)
        return pack_columns(words.view(np.uint32)), _as_bytes(scales)
    return pack_coded(quantize(rows, importance, form.bits, instruction_set, pool), form)
