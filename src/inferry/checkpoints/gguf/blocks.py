"""GGUF's tensor types, and each one's blocks as codes and scales."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints import mxfp4
from inferry.checkpoints.coding import Coded, Format, dtype_of, unpack_bits
from inferry.checkpoints.gguf import grids
from inferry.checkpoints.gguf.block_fields import Blocks, float16_at, unpack

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class GgmlType(NamedTuple):
    """One of GGUF's tensor types: a float type, or a layout of quantized blocks."""

    name: str
    format: Format
    block_bytes: int
    decode: Callable[[Blocks], Coded] | None = None  # It gives a block in each row.

    @property
    def block(self) -> int:
        """The weights in a block."""
        return self.format.block or 1

    def read(self, rows: NDArray[np.uint8]) -> NDArray[Any] | Coded:
        if self.decode is None:
            return rows.view(dtype_of(self.format.number))
        coded = self.decode(rows.reshape(-1, self.block_bytes))
        fields: Any = (each if each is None else each.reshape(len(rows), -1) for each in coded)
        return Coded(*fields)


def _q4_or_5(blocks: Blocks, bits: int, offsets: bool) -> Coded:
    """The scale, any offset, any fifth bits, and then 32 nibbles."""
    codes = unpack(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= unpack(blocks[:, -20:-16], 1, 1) << 4
    return Coded(codes, float16_at(blocks, 0), float16_at(blocks, 2) if offsets else None)


def _q8_0(blocks: Blocks) -> Coded:
    return Coded((blocks[:, 2:] ^ 128).view(np.uint8), float16_at(blocks, 0))


def _scale_then_codes(blocks: Blocks, bits: int) -> Coded:
    return Coded(unpack(blocks[:, 2:], bits, 1), float16_at(blocks, 0))


def _q2_k(blocks: Blocks) -> Coded:
    both = blocks[:, :16]  # A scale's multiplier in the low nibble, and an offset's in the high.
    codes = unpack(blocks[:, 16:80], 2, 32)
    return Coded(codes, float16_at(blocks, 80), -float16_at(blocks, 82), both & 15, both >> 4)


def _q3_k(blocks: Blocks) -> Coded:
    codes = unpack(blocks[:, 32:96], 2, 32) | unpack(blocks[:, :32], 1, 32) << 2
    multipliers = unpack(blocks[:, 96:104], 4, 8) | unpack(blocks[:, 104:108], 2, 4) << 4
    return Coded(codes, float16_at(blocks, 108), None, multipliers.view(np.int8) - 32)


def _q4_or_5_k(blocks: Blocks, bits: int) -> Coded:
    codes = unpack(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= unpack(blocks[:, 16:48], 1, 32) << 4
    # Sixteen numbers of 6 bits. The last four of each kind keep their top bits above the first's.
    firsts = blocks[:, 4:12].reshape(-1, 2, 4)
    low_bits = unpack_bits(blocks[:, 12:16], 4, 1)
    lasts = low_bits | ((firsts >> 6) << 4)
    both = np.concatenate([firsts & 63, lasts], 2)
    return Coded(codes, float16_at(blocks, 0), -float16_at(blocks, 2), both[:, 0], both[:, 1])


def _q6_k(blocks: Blocks) -> Coded:
    codes = unpack(blocks[:, :128], 4, 64) | unpack(blocks[:, 128:192], 2, 32) << 4
    return Coded(codes, float16_at(blocks, 208), None, blocks[:, 192:208].view(np.int8))


def _tq2_0(blocks: Blocks) -> Coded:
    return Coded(unpack(blocks[:, :64], 2, 32), float16_at(blocks, 64))


def _base_3(blocks: Blocks, runs: tuple[tuple[int, int], ...]) -> Coded:
    """A byte is a fraction of 256, and its digits are that fraction's in base 3.

    Each run has so many bytes of so many digits, and gives all their first digits first.
    """
    digits = (np.arange(256) * 3 ** np.arange(5)[:, None] % 256 * 3 // 256).astype(np.uint8)
    parts = []
    start = 0
    for byte_count, digit_count in runs:
        for place in range(digit_count):
            parts.append(digits[place][blocks[:, start : start + byte_count]])
        start += byte_count
    return Coded(np.concatenate(parts, 1), float16_at(blocks, start))


def _iq4_nl(blocks: Blocks) -> Coded:
    return Coded(unpack(blocks[:, 2:], 4, 16), float16_at(blocks, 0))


def _iq4_xs(blocks: Blocks) -> Coded:
    multipliers = unpack(blocks[:, 4:8], 4, 1) | unpack(blocks[:, 2:4], 2, 1) << 4
    codes = unpack(blocks[:, 8:], 4, 16)
    return Coded(codes, float16_at(blocks, 0), None, multipliers.view(np.int8) - 32)


def _mxfp4(blocks: Blocks) -> Coded:
    return Coded(unpack(blocks[:, 1:], 4, 16), mxfp4.scales(blocks[:, :1]))


# Its arguments: the bits, the zero point, the block's size, and any sub-block's size.
_codes = partial(Format, "codes", "float16")
Q2_0 = 42  # Older files of Prism ML have this number for what is now PQ2_0.
PQ2_0 = 142
TYPES = {
    0: GgmlType("F32", Format("floats", "float32"), 4),
    1: GgmlType("F16", Format("floats", "float16"), 2),
    30: GgmlType("BF16", Format("floats", "bfloat16"), 2),
    2: GgmlType("Q4_0", _codes(4, 8, 32), 18, partial(_q4_or_5, bits=4, offsets=False)),
    3: GgmlType(
        "Q4_1", _codes(4, 0, 32, offsets=True), 20, partial(_q4_or_5, bits=4, offsets=True)
    ),
    6: GgmlType("Q5_0", _codes(5, 16, 32), 22, partial(_q4_or_5, bits=5, offsets=False)),
    7: GgmlType(
        "Q5_1", _codes(5, 0, 32, offsets=True), 24, partial(_q4_or_5, bits=5, offsets=True)
    ),
    8: GgmlType("Q8_0", _codes(8, 128, 32), 34, _q8_0),
    10: GgmlType("Q2_K", _codes(2, 0, 256, 16, offsets=True, nibbles=True), 84, _q2_k),
    11: GgmlType("Q3_K", _codes(3, 4, 256, 16), 110, _q3_k),
    12: GgmlType("Q4_K", _codes(4, 0, 256, 32, offsets=True), 144, partial(_q4_or_5_k, bits=4)),
    13: GgmlType("Q5_K", _codes(5, 0, 256, 32, offsets=True), 176, partial(_q4_or_5_k, bits=5)),
    14: GgmlType("Q6_K", _codes(6, 32, 256, 16), 210, _q6_k),
    19: GgmlType("IQ1_S", grids.IQ1, 50, grids.iq1_s),
    29: GgmlType("IQ1_M", grids.IQ1, 56, grids.iq1_m),
    16: GgmlType("IQ2_XXS", grids.IQ2, 66, grids.iq2_xxs),
    17: GgmlType("IQ2_XS", grids.IQ2, 74, grids.iq2_xs),
    22: GgmlType("IQ2_S", grids.IQ2, 82, grids.iq2_s),
    18: GgmlType("IQ3_XXS", grids.IQ3_XXS, 98, grids.iq3_xxs),
    21: GgmlType("IQ3_S", grids.IQ3_S, 110, grids.iq3_s),
    20: GgmlType("IQ4_NL", _codes(4, 0, 32, levels=IQ4_LEVELS), 18, _iq4_nl),
    23: GgmlType("IQ4_XS", _codes(4, 0, 256, 32, levels=IQ4_LEVELS), 136, _iq4_xs),
    39: GgmlType("MXFP4", mxfp4.FORMAT, 17, _mxfp4),
    34: GgmlType("TQ1_0", _codes(2, 1, 256), 54, partial(_base_3, runs=((32, 5), (16, 5), (4, 4)))),
    35: GgmlType("TQ2_0", _codes(2, 1, 256), 66, _tq2_0),
    41: GgmlType("Q1_0", _codes(1, 1, 128), 18, partial(_scale_then_codes, bits=1)),
    Q2_0: GgmlType("Q2_0", _codes(2, 1, 64), 18, partial(_scale_then_codes, bits=2)),
    PQ2_0: GgmlType("PQ2_0", _codes(2, 1, 128), 34, partial(_scale_then_codes, bits=2)),
    143: GgmlType(
        "PTQ1_0", _codes(2, 1, 128), 28, partial(_base_3, runs=((16, 5), (8, 5), (2, 4)))
    ),
}
OTHER_TYPES = {
    9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 36: "I2_S",
    40: "NVFP4", 43: "F8_E4M3",
}  # fmt: skip
SUPPORTED = ", ".join(each.name for each in TYPES.values())
