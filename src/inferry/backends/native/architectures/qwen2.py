"""Qwen2 and Qwen2.5: a bias on queries, keys and values, and a window in the later layers."""

from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.decoder_config import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Layer,
)
from inferry.backends.native.architectures.fields import Length


class Qwen2(Decoder, frozen=True, kw_only=True):
    model_types = ("qwen2",)
    gguf_architecture = "qwen2"

    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    sliding_window: Length | None = 4096
    max_window_layers: int = 28

    def usual_layer_type(self, number: int) -> str:
        return SLIDING_ATTENTION if number >= self.max_window_layers else FULL_ATTENTION

    def window(self, layer: Layer) -> int | None:
        slides = self.use_sliding_window and layer.type == SLIDING_ATTENTION
        return self.sliding_window if slides else None

    def has_bias(self, block: str) -> bool:
        return block == "qkv"
