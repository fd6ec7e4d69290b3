"""LFM2 and LFM2.5: most layers have a short, gated convolution in place of attention."""

import math
from typing import Annotated

import msgspec

from inferry._native import GROUP, MOST_TAPS
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.decoder_config import FULL_ATTENTION, Layer, ModuleNames
from inferry.backends.native.architectures.fields import Epsilon, Length, Positive, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.rope import Base
from inferry.backends.native.graph import Graph, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import UnsupportedModelError

CONVOLUTION = "conv"


class Lfm2(Decoder, frozen=True, kw_only=True):
    model_types = ("lfm2",)
    gguf_architecture = "lfm2"
    known_layer_types = (FULL_ATTENTION, CONVOLUTION)
    names = ModuleNames(
        attention_norm="operator_norm",
        query_norm="self_attn.q_layernorm",
        key_norm="self_attn.k_layernorm",
        attention_output="self_attn.out_proj",
        mlp_norm="ffn_norm",
        gate="feed_forward.w1",
        up="feed_forward.w3",
        down="feed_forward.w2",
        final_norm="embedding_norm",
    )

    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Length = 128000
    rms_norm_eps: Epsilon = msgspec.field(name="norm_eps", default=1e-5)
    rope_theta: Base = 1000000.0
    tie_word_embeddings: bool = True
    conv_taps: Annotated[int, msgspec.Meta(ge=2)] = msgspec.field(name="conv_L_cache", default=3)
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    # The older spellings of layer_types, intermediate_size and tie_word_embeddings.
    full_attn_idxs: list[int] | None = None
    block_ff_dim: Size | None = None
    tie_embedding: bool | None = None

    def usual_layer_type(self, number: int) -> str:
        attends = self.full_attn_idxs is None or number in self.full_attn_idxs
        return FULL_ATTENTION if attends else CONVOLUTION

    def mlp_width(self, layer: Layer) -> int:
        """The configured width is that of an MLP with no gate, so 12288 means 8192."""
        width = self.block_ff_dim or self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return width
        width = 2 * width // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return math.ceil(width / self.block_multiple_of) * self.block_multiple_of

    @property
    def ties_embeddings(self) -> bool:
        return self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding

    def unsupported_feature(self) -> str | None:
        if self.conv_taps > MOST_TAPS:
            return f"a convolution over {self.conv_taps} positions"
        if self.hidden_size % GROUP:
            return f"a convolution of {self.hidden_size} channels, which is no multiple of {GROUP}"
        return super().unsupported_feature()

    def mix_tokens(self, graph: Graph, layer: Layer, x: Value) -> Value:
        if layer.type != CONVOLUTION:
            return super().mix_tokens(graph, layer, x)
        projected = graph.linear(
            "convolution input",
            x,
            {f"{layer.name}.conv.in_proj": 3 * self.hidden_size},
            norm=self.layer_norm(layer, self.names.attention_norm),
            bias=self.conv_bias,
        )
        name = f"{layer.name}.conv.conv"
        return graph.convolution(projected, name, self.conv_taps, bias=self.conv_bias, gated=True)

    def project(self, graph: Graph, layer: Layer, mixed: Value, residual: Value | None) -> Value:
        if layer.type != CONVOLUTION:
            return super().project(graph, layer, mixed, residual)
        output = {f"{layer.name}.conv.out_proj": self.hidden_size}
        return graph.linear(
            "convolution output", mixed, output, bias=self.conv_bias, residual=residual
        )

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        gguf.require_setting("attention.sliding_window", 0)
        fields = super().gguf_fields(gguf) | gguf.settings({"conv_taps": "shortconv.l_cache"})
        fields["block_auto_adjust_ff_dim"] = False  # The file has the true width.
        fields["conv_bias"] = any(name.endswith("shortconv.conv.bias") for name in gguf.tensors)
        # It counts key-value heads by layer, and a convolution has none.
        counts = fields.get("num_key_value_heads")
        if isinstance(counts, list):
            if len(set(counts) - {0}) > 1:
                raise UnsupportedModelError(f"{gguf.path} has unequal key-value heads")
            fields["layer_types"] = [FULL_ATTENTION if each else CONVOLUTION for each in counts]
            fields["num_key_value_heads"] = max(counts, default=0) or None
        return fields

    def gguf_modules(self) -> dict[str, str]:
        return super().gguf_modules() | {
            "token_embd_norm": "model.embedding_norm",
            "blk.{}.shortconv.in_proj": "model.layers.{}.conv.in_proj",
            "blk.{}.shortconv.conv": "model.layers.{}.conv.conv",
            "blk.{}.shortconv.out_proj": "model.layers.{}.conv.out_proj",
        }
