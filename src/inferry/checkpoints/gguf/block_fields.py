"""The fields of which GGUF's quantized blocks are made."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints.coding import unpack_bits

Blocks = NDArray[Any]  # [block][byte], as uint8.


def float16_at(blocks: Blocks, at: int) -> NDArray[np.float16]:
    return blocks[:, at : at + 2].copy().view(np.float16)


def unpack(data: Blocks, bits: int, stride: int) -> Blocks:
    """In each run of `stride` bytes, the lowest fields come first, then the next, and so on."""
    return unpack_bits(data.reshape(len(data), -1, stride), bits, 2).reshape(len(data), -1)
