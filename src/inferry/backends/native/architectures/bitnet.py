"""BitNet: Llama with squared ReLU, and a norm before each block's last projection."""

from inferry.backends.native.architectures import rope
from inferry.backends.native.architectures.decoder import Decoder, Size
from inferry.backends.native.graph import Norm


class BitNet(Decoder, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 5
    hidden_act: str = "relu2"
    rms_norm_eps: float = 1e-5
    rope_theta: rope.Base = 500000.0
    attention_bias: bool | None = None

    def has_bias(self, block: str) -> bool:
        return bool(self.attention_bias) and block != "mlp"

    def inner_norm(self, name: str) -> Norm | None:
        return self.norm(name)
