"""Stacking sequences' caches into one batch, and taking them out again.

Keys and values are padded on the left, and masked. A recurrent state has no length to pad.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import cache_utils

BY_POSITION = ("keys", "values")
RECURRENT = ("conv_states", "recurrent_states")
# The kinds of layer that keep nothing but those. A subclass may keep more, such as compressed keys.
STACKABLE = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)


def _shallow_copy(cache: Any) -> Any:
    """A copy that shares the original's large tensors, but nothing that is changed in place."""
    copied = copy.copy(cache)
    copied.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in copied.layers:
        for name, value in vars(layer).items():
            if isinstance(value, dict):
                setattr(layer, name, copy.copy(value))
            elif torch.is_tensor(value) and value.dim() == 0:
                setattr(layer, name, value.clone())
    return copied


def _has_tensor(layer: Any, name: str) -> bool:
    value: Any = getattr(layer, name, None)
    return bool(torch.is_tensor(value) and value.dim() > 1)


def _pad_left(tensor: Any, length: int) -> Any:
    return pad(tensor, (0, 0, length - tensor.shape[-2], 0))


def has_keys(cache: Any) -> bool:
    """Whether any layer attends. If none does, nothing is padded, and the model takes no mask."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return any(_has_tensor(layer, "keys") for layer in layers)


def can_stack(cache: Any) -> bool:
    if type(cache) is not cache_utils.DynamicCache:
        return False
    return all(type(layer) in STACKABLE for layer in cache.layers)


def stack(caches: Sequence[Any]) -> Any:
    """One cache with a row for each of these. The first must be the longest."""
    stacked = _shallow_copy(caches[0])
    for index, layer in enumerate(stacked.layers):
        members = [cache.layers[index] for cache in caches]
        for name in BY_POSITION:
            if _has_tensor(layer, name):
                length = getattr(layer, name).shape[-2]
                rows = [_pad_left(getattr(member, name), length) for member in members]
                setattr(layer, name, torch.cat(rows))
        for name in RECURRENT:
            states = getattr(layer, name, {})
            for key, state in states.items():
                if state is not None:
                    states[key] = torch.cat([getattr(member, name)[key] for member in members])
    return stacked


def extract(cache: Any, row: int, length: int) -> Any:
    """One sequence of this many tokens, as a cache of its own."""
    alone = _shallow_copy(cache)
    for layer in alone.layers:
        for name in BY_POSITION:
            if _has_tensor(layer, name):
                setattr(layer, name, getattr(layer, name)[row : row + 1, ..., -length:, :].clone())
        if hasattr(layer, "cumulative_length"):  # A sliding window's.
            layer.cumulative_length = length
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)
        for name in RECURRENT:
            states = getattr(layer, name, {})
            for key, state in states.items():
                if state is not None:
                    states[key] = state[row : row + 1].clone()
    return alone
