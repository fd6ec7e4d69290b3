"""Twins of the families that mix kinds of layer. Each has every kind, and unequal head counts."""

FAMILIES = {
    "lfm2": {
        "num_hidden_layers": 4,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
        "block_multiple_of": 32,
    },
}
