"""Twins that go through every test of a family: logits, GGUF, the cache and llama.cpp.

Each has every kind of layer that its family has. `twins.SHAPE` gives the other fields.
"""

FAMILIES = {
    "lfm2": {
        "num_hidden_layers": 4,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
        "block_multiple_of": 32,
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 70,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 5e3},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
        },
    },
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.05,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
    },
    "smollm3": {"num_hidden_layers": 5, "pad_token_id": None},
}
