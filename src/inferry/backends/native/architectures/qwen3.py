"""Qwen3: Qwen2 with a norm on each query and key head, in place of the bias."""

from inferry.backends.native.architectures.decoder import Size
from inferry.backends.native.architectures.qwen2 import Qwen2
from inferry.backends.native.graph import Norm


class Qwen3(Qwen2, frozen=True, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool | None = None

    def has_bias(self, block: str) -> bool:
        return bool(self.attention_bias) and block != "mlp"

    def head_norm(self, name: str) -> Norm | None:
        return self.norm(name)
