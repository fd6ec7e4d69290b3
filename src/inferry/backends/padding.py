"""Items to a padded batch and back, for the backends whose tensors are rectangles."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.backends.encoder import MASK, TOKENS, Item
from inferry.core.results import TensorInfo


def collate(items: Sequence[Item], pad_token: int, rows: int = 0, length: int = 0) -> Item:
    """Stacks items into a batch, and pads and masks their tokens.

    The batch has at least `rows` items, by repeating the last, and at least `length` tokens.
    """
    repeats = [items[-1]] * max(0, rows - len(items))
    items = [*items, *repeats]
    if TOKENS not in items[0]:
        return {name: np.stack([item[name] for item in items]) for name in items[0]}
    lengths = np.array([len(item[TOKENS]) for item in items])
    is_token = np.arange(max(length, lengths.max())) < lengths[:, None]
    batch: Item = {MASK: is_token.astype(np.int64)}
    for name in items[0]:
        batch[name] = np.full(is_token.shape, pad_token if name == TOKENS else 0, np.int64)
        batch[name][is_token] = np.concatenate([item[name] for item in items])
    return batch


def split(
    batch: Mapping[str, NDArray[Any]], items: Sequence[Item], outputs: Sequence[TensorInfo]
) -> list[Item]:
    """Each item's outputs, without the padding."""
    by_token = {each.name for each in outputs if each.shape[1:2] == ["tokens"]}
    return [
        {
            name: values[row, : len(item[TOKENS])] if name in by_token else values[row]
            for name, values in batch.items()
        }
        for row, item in enumerate(items)
    ]
