"""Llama, and the models that keep its layout, such as SmolLM2."""

from typing import ClassVar

import numpy as np

from inferry.backends.native.architectures import gguf_conventions
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import RowNumbers, Tensor


class Llama(Decoder, frozen=True, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    gguf_architecture = "llama"

    attention_bias: bool | None = None
    mlp_bias: bool | None = None

    def has_bias(self, block: str) -> bool:
        return bool(self.mlp_bias if block == "mlp" else self.attention_bias)

    @classmethod
    def reads_gguf(cls, gguf: GgufCheckpoint) -> bool:
        """A file with a window is a Mistral, which has no name of its own in GGUF."""
        return super().reads_gguf(gguf) and not gguf.setting("attention.sliding_window")

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        return super().gguf_fields(gguf) | {
            "attention_bias": gguf_conventions.has_qkv_bias(gguf),
            "mlp_bias": "blk.0.ffn_up.bias" in gguf.tensors,
        }

    def undo_gguf_conversion(self, name: str, tensor: Tensor) -> Tensor:
        """The file pairs neighbouring rows of a head for rotation, and we pair its two halves."""
        if self.names.query not in name and self.names.key not in name:
            return tensor
        head_size = self.head_dim or self.hidden_size // self.num_attention_heads

        def stored_rows(rows: RowNumbers) -> RowNumbers:
            head, place = np.divmod(rows, head_size)
            half, pair = np.divmod(place, head_size // 2)
            stored: RowNumbers = head * head_size + 2 * pair + half
            return stored

        return tensor.reordered(stored_rows)
