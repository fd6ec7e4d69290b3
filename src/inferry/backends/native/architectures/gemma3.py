"""Gemma 3's text model: windows in five layers of six, and a norm after each block too."""

import math
from typing import ClassVar

import msgspec

from inferry.backends.native.architectures import gguf_conventions
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.decoder_config import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Layer,
    ModuleNames,
    window_types,
)
from inferry.backends.native.architectures.fields import Length, Positive, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.rope import Base, Rope
from inferry.backends.native.graph import Graph, Norm, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor

LAYERS_OF_27B = 62


class Gemma3(Decoder, frozen=True, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text",)
    gguf_architecture: ClassVar[str | None] = "gemma3"
    names = ModuleNames(
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        mlp_norm="pre_feedforward_layernorm",
    )

    vocab_size: Size = 262208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = msgspec.field(name="hidden_activation", default="gelu_pytorch_tanh")
    max_position_embeddings: Length = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool | None = None
    query_pre_attn_scalar: Positive = 256
    sliding_window: Length | None = 4096
    sliding_window_pattern: Size = 6  # The last layer of so many has no window.
    rope_theta: Base = 1000000.0
    rope_local_base_freq: Base = 10000.0
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | str | None = None

    def usual_layer_type(self, number: int) -> str:
        is_global = (number + 1) % self.sliding_window_pattern == 0
        return FULL_ATTENTION if is_global else SLIDING_ATTENTION

    def window(self, layer: Layer) -> int | None:
        return self.sliding_window if layer.type == SLIDING_ATTENTION else None

    def rope(self, layer: Layer) -> Rope:
        """Windowed layers have their own base, and `rope_scaling` is only for the others."""
        by_type = self.rope_parameters or Rope()
        if layer.type == SLIDING_ATTENTION:
            rope = by_type.sliding_attention or Rope()
            base = rope.rope_theta or self.rope_local_base_freq
        else:
            unscaled = by_type.full_attention or Rope()
            rope = self.rope_scaling or unscaled
            base = rope.rope_theta or unscaled.rope_theta or self.rope_theta
        share = rope.partial_rotary_factor or self.partial_rotary_factor
        return msgspec.structs.replace(rope, rope_theta=base, partial_rotary_factor=share)

    def attention_scale(self, layer: Layer) -> float:
        return 1 / math.sqrt(self.query_pre_attn_scalar)

    def has_bias(self, block: str) -> bool:
        return bool(self.attention_bias) and block != "mlp"

    def norm(self, name: str) -> Norm:
        return Norm(name, self.rms_norm_eps, gain_offset=1.0)

    def unsupported_feature(self) -> str | None:
        if self.use_bidirectional_attention not in (None, False, "vision"):  # Only within images.
            return "use_bidirectional_attention"
        if self.attn_logit_softcapping:
            return "attn_logit_softcapping"
        if self.rope_parameters and not self.rope_parameters.is_by_layer_type:
            return "rope_parameters that name no type of layer"
        return super().unsupported_feature()

    def embed(self, graph: Graph, name: str) -> Value:
        return graph.scale(super().embed(graph, name), math.sqrt(self.hidden_size))

    def finish_layer(self, graph: Graph, layer: Layer, mixed: Value, x: Value) -> Value:
        """Each block's output is normalized before it joins the residual stream."""
        attended = self.project(graph, layer, mixed, residual=None)
        norm = self.norm(f"{layer.name}.post_attention_layernorm")
        x = graph.add(x, graph.normalize(attended, norm))
        transformed = self.feed_forward(graph, layer, x, residual=None)
        norm = self.norm(f"{layer.name}.post_feedforward_layernorm")
        return graph.add(x, graph.normalize(transformed, norm))

    def output_head(self, graph: Graph, name: str, x: Value, norm: Norm) -> Value:
        logits = super().output_head(graph, name, x, norm)
        if self.final_logit_softcapping:
            return graph.soft_cap(logits, self.final_logit_softcapping)
        return logits

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        gguf.require_setting("rope.scaling.attn_factor", 1)
        fields = super().gguf_fields(gguf) | gguf.settings(
            {
                "rope_local_base_freq": "rope.freq_base_swa",
                "sliding_window_pattern": "attention.sliding_window_pattern",
            }
        )
        fields["attention_bias"] = gguf_conventions.has_qkv_bias(gguf)
        fields["sliding_window"] = gguf.setting("attention.sliding_window") or None
        fields["final_logit_softcapping"] = gguf.setting("final_logit_softcapping") or None
        if fields["sliding_window"] is None:
            fields["sliding_window_pattern"] = 1
        elif isinstance(fields.get("sliding_window_pattern"), list):
            fields["layer_types"] = window_types(fields.pop("sliding_window_pattern"))
        # The file does not record this. It is the head's size, except in the 27B model.
        is_27b = fields.get("num_hidden_layers") == LAYERS_OF_27B
        fields["query_pre_attn_scalar"] = 168 if is_27b else fields["head_dim"]
        return fields

    def gguf_modules(self) -> dict[str, str]:
        return super().gguf_modules() | {
            "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
            "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
        }

    def undo_gguf_conversion(self, name: str, tensor: Tensor) -> Tensor:
        """The converter has added the 1 to each norm's weight."""
        return tensor.mapped(lambda gain: gain - 1) if name.endswith("norm.weight") else tensor
