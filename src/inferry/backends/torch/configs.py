"""What a decoder's configuration says about its context and its cache.

Layers may differ, so whatever belongs to a layer is read from that layer's own configuration.
"""

import math
from typing import Any

DEFAULT_CONTEXT = 4096  # For a model that declares none.
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
PADDING_SENSITIVE_KEYS = ("attention_chunk_size", "attn_temperature_tuning")


def _layers(config: Any) -> list[Any]:
    if config.is_heterogeneous:
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 1)


def max_context(config: Any) -> int:
    for key in CONTEXT_KEYS:
        length: int = getattr(config, key, None) or 0
        if length > 0:
            return length
    return DEFAULT_CONTEXT


def rope_switch(config: Any) -> float:
    """The length past which LongRoPE changes all its frequencies. Other kinds never do."""
    rope = getattr(_layers(config)[0], "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return math.inf
    length: float = rope["original_max_position_embeddings"]
    return length


def counts_padding(config: Any) -> bool:
    """Whether a batch's padding would shift its positions, as it does Llama 4's."""
    layers = _layers(config)
    return any(getattr(layer, key, None) for layer in layers for key in PADDING_SENSITIVE_KEYS)


def values_per_token(config: Any) -> int:
    """The size of a token's keys and values. Every layer counts as one that attends to all."""
    return sum(map(_layer_values, _layers(config)))


def _layer_values(layer: Any) -> int:
    heads = getattr(layer, "num_attention_heads", None) or 1
    kv_heads = getattr(layer, "num_key_value_heads", None)
    if not isinstance(kv_heads, int):
        kv_heads = heads
    head_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int(2 * kv_heads * head_size)
