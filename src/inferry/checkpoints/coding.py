"""Quantized weights in one affine form, which every file's reader gives and the kernels take."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Number = Literal["float16", "bfloat16", "float32"]


class Format(NamedTuple):
    """How a matrix's weights are coded. native/kernels.h defines the fields.

    A code's weight is scale * (code - zero_point) + offset; or scale * levels[code].
    """

    coding: Literal["floats", "words", "codes"]
    number: Number = "float16"  # Of the floats; or of the scales and offsets.
    bits: int = 0
    zero_point: int = 0
    block: int = 0  # Columns with one scale and offset.
    sub_block: int = 0  # Columns with one multiplier of each, if they have any.
    offsets: bool = False
    nibbles: bool = False  # Whether the multipliers have only four bits.
    row_scaled_input: bool = False
    levels: tuple[int, ...] = ()  # What each code stands for, where the steps are uneven.


class Coded(NamedTuple):
    """Some rows of a quantized matrix."""

    codes: NDArray[np.uint8]  # [row][column]
    scales: NDArray[Any]  # [row][block]
    offsets: NDArray[Any] | None = None
    scale_multipliers: NDArray[Any] | None = None  # [row][sub-block]
    offset_multipliers: NDArray[Any] | None = None

    def take(self, rows: NDArray[np.int64]) -> "Coded":
        return Coded(self.codes[rows], self.scales[rows], *(_take(each, rows) for each in self[2:]))

    @staticmethod
    def join(parts: Sequence["Coded"]) -> "Coded":
        """Each part's rows after the last one's."""
        fields: Any = (
            None if arrays[0] is None else np.concatenate(arrays)
            for arrays in zip(*parts, strict=True)
        )
        return Coded(*fields)

    def values(self, form: Format) -> NDArray[np.float32]:
        """The weights as floats."""
        rows, columns = self.codes.shape

        def spread(factors: NDArray[Any], multipliers: NDArray[Any] | None) -> NDArray[Any]:
            floats = factors.astype(np.float32)[:, :, None]
            if multipliers is not None:
                floats = floats * multipliers.reshape(*factors.shape, -1).astype(np.float32)
            return floats.reshape(rows, -1, 1)

        levels = np.array(form.levels, np.float32)[self.codes] if form.levels else self.codes
        levels = levels.astype(np.float32)
        if form.bits == 1 and form.zero_point:  # The two codes stand for -1 and +1.
            levels *= 2
        levels -= form.zero_point
        values = levels.reshape(rows, -1, form.sub_block or form.block)
        values *= spread(self.scales, self.scale_multipliers)
        if self.offsets is not None:
            values += spread(self.offsets, self.offset_multipliers)
        return values.reshape(rows, columns)


def _take(array: NDArray[Any] | None, rows: NDArray[np.int64]) -> NDArray[Any] | None:
    return None if array is None else array[rows]


def dtype_of(name: str) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16; a warm load never needs it)

    return np.dtype(name)


def unpack_bits(data: NDArray[Any], bits: int, axis: int) -> NDArray[Any]:
    """Each byte's fields, lowest first, along a new axis at this place."""
    return np.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis)
