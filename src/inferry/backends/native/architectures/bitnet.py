"""BitNet: Llama with squared ReLU, and a norm before each block's last projection."""

from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.decoder_config import ModuleNames
from inferry.backends.native.architectures.fields import Epsilon, Size
from inferry.backends.native.architectures.rope import Base


class BitNet(Decoder, frozen=True, kw_only=True):
    model_types = ("bitnet",)
    names = ModuleNames(
        attention_output_norm="self_attn.attn_sub_norm", down_norm="mlp.ffn_sub_norm"
    )

    num_key_value_heads: Size | None = 5
    hidden_act: str = "relu2"
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Base = 500000.0
    attention_bias: bool | None = None

    def has_bias(self, block: str) -> bool:
        return bool(self.attention_bias) and block != "mlp"
