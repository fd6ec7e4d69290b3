"""Mistral and Ministral: Llama with a sliding window, in every layer or in those that it lists."""

from typing import ClassVar

from inferry.backends.native.architectures.decoder_config import SLIDING_ATTENTION, Layer
from inferry.backends.native.architectures.fields import Length, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.llama import Llama
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint


class Mistral(Llama, frozen=True, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("mistral", "ministral")

    num_attention_heads: Size = 32  # A multimodal model's configuration may leave out a default.
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096

    def usual_layer_type(self, number: int) -> str:
        return SLIDING_ATTENTION

    def window(self, layer: Layer) -> int | None:
        return self.sliding_window if layer.type == SLIDING_ATTENTION else None

    def has_bias(self, block: str) -> bool:
        return False

    @classmethod
    def reads_gguf(cls, gguf: GgufCheckpoint) -> bool:
        return gguf.architecture == "llama" and bool(gguf.setting("attention.sliding_window"))

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        window = gguf.setting("attention.sliding_window")
        return super().gguf_fields(gguf) | {"sliding_window": window}
