"""Phi-3 and Phi-4: Llama with fused projections, and with LongRoPE in the long-context sizes."""

import logging
from typing import Self

import msgspec

from inferry.backends.native.architectures import gguf_conventions
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.decoder_config import Layer
from inferry.backends.native.architectures.fields import Epsilon, Length, Positive
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.rope import Rope
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint

log = logging.getLogger(__name__)


class Phi3(Decoder, frozen=True, kw_only=True):
    model_types = ("phi3",)
    gguf_architecture = "phi3"
    known_rope_kinds = ("default", "longrope")
    allows_partial_rope = True

    max_position_embeddings: Length = 4096
    original_max_position_embeddings: Positive | None = 4096
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Length | None = None

    def rope(self, layer: Layer) -> Rope:
        """The first configurations had two other names for LongRoPE."""
        rope = super().rope(layer)
        if rope.kind in ("su", "yarn") and rope.long_factor:
            return msgspec.structs.replace(rope, rope_type="longrope")
        return rope

    def for_context(self, context: int | None) -> Self:
        """LongRoPE has one set of factors up to the trained length, and another for longer texts.

        transformers changes sets when a sequence passes that length, which spoils the keys in its
        cache. We choose once, as llama.cpp does. Unless a longer context is asked for, it is the
        short set, with which the model answers best, and the context ends where that set does.
        """
        rope = self.rope(self.layers()[0])
        if rope.kind != "longrope":
            return self
        short_reach = rope.reach(self.max_position_embeddings)
        if context is None and short_reach < self.max_position_embeddings:
            log.warning(
                "this model's context is %d tokens, in which it answers best; "
                "--context raises it to as many as %d",
                short_reach,
                self.max_position_embeddings,
            )
        is_long = context is not None and context > short_reach
        chosen = msgspec.structs.replace(rope, uses_long_factor=is_long)
        return msgspec.structs.replace(self, rope_scaling=chosen)

    def window(self, layer: Layer) -> int | None:
        """Several sizes name a window that is longer than any context."""
        if self.sliding_window and self.sliding_window < self.max_position_embeddings:
            return self.sliding_window
        return None

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        return super().gguf_fields(gguf) | {
            "original_max_position_embeddings": None,  # The rope's own is used.
            "sliding_window": gguf.setting("attention.sliding_window") or None,
        }

    def gguf_modules(self) -> dict[str, str]:
        return super().gguf_modules() | gguf_conventions.in_layers({"ffn_up": self.names.gate_up})
