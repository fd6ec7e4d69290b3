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
    "TQ1_0": (34, 256, 54, [52]),
    "TQ2_0": (35, 256, 66, [64]),
    "Q1_0": (41, 128, 18, [0]),
    "Q2_0": (42, 64, 18, [0]),
    "old Q2_0": (42, 128, 34, [0]),
    "PQ2_0": (142, 128, 34, [0]),
}
FLOATS = {"F32": 0, "F16": 1, "BF16": 30}


def decode(kind, data):
    """By the `gguf` package; or, for the types that its release lacks, by their description."""
    if kind in FLOATS or TYPES[kind][0] < 41:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    blocks = data.reshape(-1, TYPES[kind][2])
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (blocks[:, :2].copy().view(np.float16) * levels).reshape(len(data), -1)


def random_rows(kind, shape, rng):
    """Their bytes. The weights have a root mean square of about 0.05."""
    if kind in FLOATS:
        values = rng.normal(0, 0.05, shape).astype(np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    _, weights, size, places = TYPES[kind]
    blocks = rng.integers(0, 256, (shape[0] * shape[1] // weights, size), np.uint8)
    factors = rng.uniform(0.5, 1.5, (len(blocks), len(places))) * rng.choice(
        [-1, 1], (len(blocks), 1)
    )
    for _ in range(2):
        for place, column in zip(places, factors.T, strict=True):
            blocks[:, place : place + 2] = column.astype(np.float16)[:, None].view(np.uint8)
        factors *= 0.05 / np.sqrt(np.mean(np.square(decode(kind, blocks))))
    return blocks.reshape(shape[0], -1)


def add_rows(writer, name, kind, data, shape):
    """As int8, which the writer stores without knowing the type."""
    number = FLOATS[kind] if kind in FLOATS else TYPES[kind][0] if kind in TYPES else kind
    writer.add_tensor(name, data.view(np.int8), shape, number)
