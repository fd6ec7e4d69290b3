"""Stacking sequences' caches into one batch, and taking them out again.

Keys and values are padded on the left, and masked. A recurrent state has no length to pad.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

BY_POSITION = ("keys", "values")
RECURRENT = ("conv_states", "recurrent_states")


def _blank_copy(cache: Any) -> Any:
    """It shares tensors with the original, but nothing that is changed in place."""
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in twin.layers:
        for name, value in vars(layer).items():
            if isinstance(value, dict) or (torch.is_tensor(value) and value.dim() == 0):
                setattr(layer, name, copy.copy(value) if isinstance(value, dict) else value.clone())
    return twin


def _has(layer: Any, name: str) -> bool:
    value: Any = getattr(layer, name, None)
    return bool(torch.is_tensor(value) and value.dim() > 1)


def has_keys(cache: Any) -> bool:
    """If not, it has no padding either, and its model takes no mask for the past."""
    return any(_has(layer, "keys") for layer in getattr(cache, "layers", ()))


def stack(caches: Sequence[Any]) -> Any:
    """The first is the longest."""
    stacked = _blank_copy(caches[0])
    for index, layer in enumerate(stacked.layers):
        members = [cache.layers[index] for cache in caches]
        for name in (name for name in BY_POSITION if _has(layer, name)):
            length = getattr(layer, name).shape[-2]
            parts = (getattr(member, name) for member in members)
            setattr(
                layer,
                name,
                torch.cat([pad(part, (0, 0, length - part.shape[-2], 0)) for part in parts]),
            )
        for name in RECURRENT:
            for key, state in (states := getattr(layer, name, {})).items():
                if state is not None:
                    states[key] = torch.cat([getattr(member, name)[key] for member in members])
    return stacked


def extract(cache: Any, row: int, length: int) -> Any:
    """One sequence of this many tokens, as a cache of its own."""
    alone = _blank_copy(cache)
    for layer in alone.layers:
        for name in (name for name in BY_POSITION if _has(layer, name)):
            setattr(layer, name, getattr(layer, name)[row : row + 1, ..., -length:, :].clone())
        if hasattr(layer, "cumulative_length"):  # A sliding window's.
            layer.cumulative_length = length
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)
        for name in RECURRENT:
            for key, state in (states := getattr(layer, name, {})).items():
                if state is not None:
                    states[key] = state[row : row + 1].clone()
    return alone
