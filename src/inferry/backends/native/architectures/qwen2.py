"""Qwen2 and Qwen2.5: a bias on queries, keys and values, and a window in the later layers."""

from typing import Literal

from inferry.backends.native.architectures.decoder import Decoder, Length


class Qwen2(Decoder, frozen=True, kw_only=True):
    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    sliding_window: Length | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each layer")

    def has_bias(self, block: str) -> bool:
        return block == "qkv"

    def window(self, layer: int) -> int | None:
        if self.layer_types is None:
            slides = layer >= self.max_window_layers
        else:
            slides = self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides and self.use_sliding_window else None
