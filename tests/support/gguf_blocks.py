"""Random blocks of each of GGUF's tensor types, and their values."""

import gguf
import numpy as np

# Each type's id, weights and bytes a block, and where its float16 numbers lie.
TYPES = {
    "Q4_0": (2, 32, 18, [0]),
    "Q4_1": (3, 32, 20, [0, 2]),
    "Q5_0": (6, 32, 22, [0]),
    "Q5_1": (7, 32, 24, [0, 2]),
    "Q8_0": (8, 32, 34, [0]),
    "Q2_K": (10, 256, 84, [80, 82]),
    "Q3_K": (11, 256, 110, [108]),
    "Q4_K": (12, 256, 144, [0, 2]),
    "Q5_K": (13, 256, 176, [0, 2]),
    "Q6_K": (14, 256, 210, [208]),
    "IQ1_S": (19, 256, 50, [0]),
    "IQ1_M": (29, 256, 56, []),
    "IQ2_XXS": (16, 256, 66, [0]),
    "IQ2_XS": (17, 256, 74, [0]),
    "IQ2_S": (22, 256, 82, [0]),
    "IQ3_XXS": (18, 256, 98, [0]),
    "IQ3_S": (21, 256, 110, [0]),
    "IQ4_NL": (20, 32, 18, [0]),
    "IQ4_XS": (23, 256, 136, [0]),
    "MXFP4": (39, 32, 17, []),
    "TQ1_0": (34, 256, 54, [52]),
    "TQ2_0": (35, 256, 66, [64]),
    "Q1_0": (41, 128, 18, [0]),
    "Q2_0": (42, 64, 18, [0]),
    "old Q2_0": (42, 128, 34, [0]),
    "PQ2_0": (142, 128, 34, [0]),
    "PTQ1_0": (143, 128, 28, [26]),
}
FLOATS = {"F32": 0, "F16": 1, "BF16": 30}


def decode(kind, data):
    """By the `gguf` package; or, for the types that its release lacks, by their description."""
    if kind in FLOATS or TYPES[kind][0] < 41:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    blocks = data.reshape(-1, TYPES[kind][2])
    if kind == "PTQ1_0":
        scales, levels = blocks[:, 26:], _ptq1_0_digits(blocks) - 1
    else:
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        scales = blocks[:, :2]
        levels = 2 * bits - 1 if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (scales.copy().view(np.float16) * levels).reshape(len(data), -1)


def _ptq1_0_digits(blocks):
    """A byte stands for a number below 243, whose first digit is the most significant."""
    places = [(byte, digit) for digit in range(5) for byte in range(16)]
    places += [(byte, digit) for digit in range(5) for byte in range(16, 24)]
    places += [(byte, digit) for digit in range(4) for byte in range(24, 26)]
    numbers = blocks.astype(int) * 243 // 256
    digits = [numbers[:, byte] // 3 ** (4 - digit) % 3 for byte, digit in places]
    return np.stack(digits, 1).astype(np.float32)


def set_scales(kind, blocks, factors):
    """`factors` has a column for each of a block's scales."""
    if kind == "MXFP4":  # Only a power of two.
        blocks[:, 0] = np.round(np.log2(np.abs(factors[:, 0]))) + 128
    elif kind == "IQ1_M":  # Spread over the high nibbles of four bytes.
        bits = factors[:, :1].astype(np.float16).view(np.uint16)
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (bits >> [0, 4, 8, 12] & 15) << 4
    else:
        for place, column in zip(TYPES[kind][3], factors.T, strict=True):
            blocks[:, place : place + 2] = column.astype(np.float16)[:, None].view(np.uint8)


def random_rows(kind, shape, rng):
    """Their bytes. The weights have a root mean square of about 0.05."""
    if kind in FLOATS:
        values = rng.normal(0, 0.05, shape).astype(np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    _, weights, size, places = TYPES[kind]
    blocks = rng.integers(0, 256, (shape[0] * shape[1] // weights, size), np.uint8)
    factors = rng.uniform(0.5, 1.5, (len(blocks), len(places) or 1))
    factors *= rng.choice([-1, 1], (len(blocks), 1))
    for _ in range(2):
        set_scales(kind, blocks, factors)
        factors *= 0.05 / np.sqrt(np.mean(np.square(decode(kind, blocks))))
    return blocks.reshape(shape[0], -1)


def add_rows(writer, name, kind, data, shape):
    """As int8, which the writer stores without knowing the type."""
    number = FLOATS[kind] if kind in FLOATS else TYPES[kind][0] if kind in TYPES else kind
    writer.add_tensor(name, data.view(np.int8), shape, number)
