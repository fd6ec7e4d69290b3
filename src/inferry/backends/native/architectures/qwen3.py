"""Qwen3: Qwen2 with a norm on each query and key head, in place of the bias."""

from inferry.backends.native.architectures.decoder_config import ModuleNames
from inferry.backends.native.architectures.fields import Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.qwen2 import Qwen2
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint


class Qwen3(Qwen2, frozen=True, kw_only=True):
    model_types = ("qwen3",)
    gguf_architecture = "qwen3"
    names = ModuleNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")

    head_dim: Size | None = 128
    attention_bias: bool | None = None

    def has_bias(self, block: str) -> bool:
        return bool(self.attention_bias) and block != "mlp"

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        return super().gguf_fields(gguf) | {"attention_bias": "blk.0.attn_q.bias" in gguf.tensors}
