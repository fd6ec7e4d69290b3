"""Llama, and the models that keep its layout, such as SmolLM2."""

from inferry.backends.native.architectures.decoder import Decoder


class Llama(Decoder, frozen=True, kw_only=True):
    attention_bias: bool | None = None
    mlp_bias: bool | None = None

    def has_bias(self, block: str) -> bool:
        return bool(self.mlp_bias if block == "mlp" else self.attention_bias)
