"""Mistral: one sliding window for every layer."""

from inferry.backends.native.architectures.decoder import Decoder, Length, Size


class Mistral(Decoder, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window
