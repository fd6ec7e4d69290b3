"""GGUF's IQ1, IQ2 and IQ3 types, in which a run of weights is an entry of a fixed grid.

A grid's values come from a few levels. So each weight gets a code of its own: its level's number,
below one more bit that gives the sign or, in IQ1, the direction of a small shift. That takes more
memory than the file does, keeps every value exactly, and needs no kernels of its own.

Eight codes are handled at a time, as the bytes of one 64-bit word.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints.coding import Coded, Format
from inferry.checkpoints.gguf.block_fields import Blocks, float16_at, unpack

Integers = NDArray[Any]

# The values that each type's grid holds, in rising order.
IQ1_VALUES = (-1, 0, 1)
IQ2_VALUES = (8, 25, 43)
IQ3_XXS_VALUES = (4, 12, 20, 28, 36, 44, 52, 62)
IQ3_S_VALUES = (1, 3, 5, 7, 9, 11, 13, 15)


def _signed(values: tuple[int, ...]) -> tuple[int, ...]:
    return (*values, *(-value for value in values))


# IQ1 adds or subtracts an eighth, so its levels count eighths. Codes 3 and 7 do not occur.
IQ1 = Format("codes", "float32", 3, 0, 256, 16, levels=(-7, 1, 9, 0, -9, -1, 7, 0))
IQ2 = Format("codes", "float32", 3, 0, 256, 16, levels=_signed((*IQ2_VALUES, 0)))
IQ3_XXS = Format("codes", "float32", 4, 0, 256, 32, levels=_signed(IQ3_XXS_VALUES))
IQ3_S = Format("codes", "float16", 4, 0, 256, 32, levels=_signed(IQ3_S_VALUES))

_BYTES = np.arange(256, dtype=np.uint8)
# For each byte, a word that has one of its bits in each of its own bytes.
_SPREAD_BITS = np.unpackbits(_BYTES, bitorder="little").view(np.uint64)
# Where only seven signs are stored, the eighth makes the number of minuses even.
_WITH_EIGHTH_SIGN = _BYTES[:128] | (np.bitwise_count(_BYTES[:128]) & 1) << 7


@cache
def _grid(type_name: str, values: tuple[int, ...]) -> Integers:
    """Each entry as one word, whose bytes are the places of its weights among `values`."""
    import gguf  # It is slow to import, and only packing one of these types needs it.

    definition = getattr(gguf.quants, type_name)
    definition.init_grid()
    entries = definition.grid.reshape(definition.grid_shape)
    codes: Integers = np.searchsorted(values, entries).astype(np.uint8)
    return codes.view(f"u{entries.shape[1]}").reshape(-1)


def _codes(grid: Integers, entries: Integers, top_bits: Integers, bits: int) -> Blocks:
    """Looks up the entries. `top_bits` has a byte for each eight weights, lowest bit first."""
    words = grid.take(entries).view(np.uint64)
    words |= (_SPREAD_BITS << np.uint64(bits - 1)).take(top_bits)
    return words.view(np.uint8)


def _fields(words: Integers, bits: int, count: int) -> Integers:
    """The lowest `count` fields of each word, one after another."""
    shifts = np.arange(count, dtype=words.dtype) * bits
    fields: Integers = (words[:, :, None] >> shifts) & (2**bits - 1)
    return fields.reshape(len(words), -1)


def _words(data: Blocks, size: int) -> Integers:
    return np.ascontiguousarray(data).view(f"<u{size}")


def _with_high_bits(low_bytes: Blocks, high_bits: Integers) -> Integers:
    entries: Integers = low_bytes | high_bits.astype(np.uint16) << 8
    return entries


def _odd(numbers: Integers, repeats: int = 1) -> Integers:
    """A sub-block's multiplier is stored as the n of 2n + 1."""
    return np.repeat(2 * numbers.astype(np.int8) + 1, repeats, axis=1)


def _divided(scales: NDArray[np.float16], divisor: int) -> NDArray[np.float32]:
    """In float32, since a small float16 would lose bits."""
    with np.errstate(invalid="ignore"):  # The caller refuses what is not finite.
        return scales.astype(np.float32) / np.float32(divisor)


def iq1_s(blocks: Blocks) -> Coded:
    """For 32 weights, a word has four entries' high bits, the multiplier, and the shift's sign."""
    words = _words(blocks[:, 34:], 2)
    entries = _with_high_bits(blocks[:, 2:34], _fields(words, 3, 4))
    downward = np.repeat(words >> 15, 4, axis=1)
    codes = _codes(_grid("IQ1_S", IQ1_VALUES), entries, downward * 255, 3)
    return Coded(codes, _divided(float16_at(blocks, 0), 8), None, _odd(words >> 12 & 7, 2))


def iq1_m(blocks: Blocks) -> Coded:
    """For 8 weights, a nibble has the entry's high bits and the shift's sign.

    Four words follow, each with four multipliers below a quarter of the scale's bits.
    """
    nibbles = unpack(blocks[:, 32:48], 4, 1)
    words = _words(blocks[:, 48:], 2)
    entries = _with_high_bits(blocks[:, :32], nibbles & 7)
    codes = _codes(_grid("IQ1_M", IQ1_VALUES), entries, (nibbles >> 3) * 255, 3)
    quarters = (words >> 12) << np.array([0, 4, 8, 12], np.uint16)
    scales = np.bitwise_or.reduce(quarters, axis=1, keepdims=True).view(np.float16)
    return Coded(codes, _divided(scales, 8), None, _odd(_fields(words, 3, 4)))


def iq2_xxs(blocks: Blocks) -> Coded:
    """For 32 weights: four entries, and a word with their signs below the multiplier."""
    groups = blocks[:, 2:].reshape(len(blocks), 8, 8)
    entries = groups[:, :, :4].reshape(len(blocks), -1)
    words = _words(groups[:, :, 4:], 4)[:, :, 0]
    signs = _WITH_EIGHTH_SIGN.take(_fields(words, 7, 4))
    codes = _codes(_grid("IQ2_XXS", IQ2_VALUES), entries, signs, 3)
    return Coded(codes, _divided(float16_at(blocks, 0), 8), None, _odd(words >> 28, 2))


def iq2_xs(blocks: Blocks) -> Coded:
    """For 8 weights, a word has the entry below the signs. The multipliers follow."""
    words = _words(blocks[:, 2:66], 2)
    signs = _WITH_EIGHTH_SIGN.take(words >> 9)
    codes = _codes(_grid("IQ2_XS", IQ2_VALUES), words & 511, signs, 3)
    multipliers = _odd(unpack(blocks[:, 66:], 4, 1))
    return Coded(codes, _divided(float16_at(blocks, 0), 8), None, multipliers)


def iq2_s(blocks: Blocks) -> Coded:
    """The entries' low bytes, the signs, the entries' high bits, and the multipliers."""
    entries = _with_high_bits(blocks[:, 2:34], unpack(blocks[:, 66:74], 2, 1))
    codes = _codes(_grid("IQ2_S", IQ2_VALUES), entries, blocks[:, 34:66], 3)
    multipliers = _odd(unpack(blocks[:, 74:], 4, 1))
    return Coded(codes, _divided(float16_at(blocks, 0), 8), None, multipliers)


def iq3_xxs(blocks: Blocks) -> Coded:
    """An entry for each 4 weights; then, for 32, a word with their signs below the multiplier."""
    words = _words(blocks[:, 66:], 4)
    signs = _WITH_EIGHTH_SIGN.take(_fields(words, 7, 4))
    codes = _codes(_grid("IQ3_XXS", IQ3_XXS_VALUES), blocks[:, 2:66], signs, 4)
    return Coded(codes, _divided(float16_at(blocks, 0), 4), None, _odd(words >> 28))


def iq3_s(blocks: Blocks) -> Coded:
    """The entries' low bytes, their ninth bits, the signs, and the multipliers."""
    entries = _with_high_bits(blocks[:, 2:66], unpack(blocks[:, 66:74], 1, 1))
    codes = _codes(_grid("IQ3_S", IQ3_S_VALUES), entries, blocks[:, 74:106], 4)
    return Coded(codes, float16_at(blocks, 0), None, _odd(unpack(blocks[:, 106:], 4, 1)))
