"""The kernels' weight layout, which native/kernels.h defines: rows of floats in, panels out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry import _native
from inferry._native import GROUP, PANEL

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


def pad(array: Floats, *shape: int) -> Floats:
    if array.shape == shape:
        return array
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


def packed_sizes(rows: int, columns: int, bits: int) -> tuple[int, int]:
    """The bytes of a padded matrix's weights, and of its scales."""
    return rows * columns * bits // 8, rows * columns // GROUP * 2 if bits <= 8 else 0


def interleave(gate: Floats, up: Floats) -> Floats:
    """Pairs 16 gate rows with their 16 up rows, so that one panel gives 16 finished outputs."""
    halves = [rows.reshape(-1, PANEL // 2, *rows.shape[1:]) for rows in (gate, up)]
    return np.stack(halves, axis=1).reshape(-1, *gate.shape[1:])


def _as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).view(np.uint8).reshape(-1)


def pack_columns(values: NDArray[Any]) -> Bytes:
    """[row][column] to [panel][column][row]: the layout of float weights, and of scales."""
    return _as_bytes(values.reshape(-1, PANEL, values.shape[1]).transpose(0, 2, 1))


def pack_codes(codes: Bytes, bits: int) -> Bytes:
    """[row][column] codes, a byte each, to panels of steps that share their bytes."""
    shared = 8 // bits
    steps = codes.view(np.uint32).reshape(len(codes), -1, shared)
    merged = steps[:, :, 0].copy()
    for step in range(1, shared):
        merged |= steps[:, :, step] << (step * bits)
    return pack_columns(merged)


def quantize(
    rows: Floats, importance: Floats, bits: int, instruction_set: str, pool: _native.Pool
) -> tuple[Bytes, NDArray[np.float16]]:
    codes = np.empty(rows.shape, np.uint8)
    scales = np.empty((len(rows), rows.shape[1] // GROUP), np.float16)
    _native.quantize(instruction_set, pool, rows, importance, bits, codes, scales.view(np.uint16))
    return codes, scales


def pack(
    rows: Floats, importance: Floats, bits: int, instruction_set: str, pool: _native.Pool
) -> tuple[Bytes, Bytes]:
    """The weights and the scales of whole panels."""
    if bits > 8:
        return pack_columns(rows.astype(f"float{bits}", copy=False)), np.empty(0, np.uint8)
    codes, scales = quantize(rows, importance, bits, instruction_set, pool)
    return pack_codes(codes, bits), pack_columns(scales)
