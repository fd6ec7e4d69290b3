"""Qwen3.5, 3.6 and 3.8: three layers of gated DeltaNet for each one of gated attention."""

from typing import Annotated

import msgspec

from inferry._native import MOST_TAPS
from inferry.backends.native.architectures import qwen3_5_tensors
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.decoder_config import FULL_ATTENTION, Layer, ModuleNames
from inferry.backends.native.architectures.fields import ACTIVATIONS, Length, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.rope import Share
from inferry.backends.native.graph import Activation, DeltaHeads, Graph, Norm, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError

LINEAR_ATTENTION = "linear_attention"
HeadNumber = Annotated[int, msgspec.Meta(gt=0, le=2**10)]  # A count of heads, or a head's size.

GGUF_KEYS = {
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


class Qwen35(Decoder, frozen=True, kw_only=True):
    """The text model. Its rotary embedding has an axis each for time, rows and columns."""

    model_types = ("qwen3_5_text",)
    gguf_architecture = "qwen35"
    known_layer_types = (FULL_ATTENTION, LINEAR_ATTENTION)
    allows_partial_rope = True
    usual_sections = (11, 11, 10)
    names = ModuleNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Length = 32768
    partial_rotary_factor: Share | None = 0.25
    attention_bias: bool | None = None
    attn_output_gate: bool = True
    output_gate_type: str | None = None
    full_attention_interval: Size = 4  # The last layer of so many has attention.
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2)] = 4
    linear_key_head_dim: HeadNumber = 128
    linear_value_head_dim: HeadNumber = 128
    linear_num_key_heads: HeadNumber = 16
    linear_num_value_heads: HeadNumber = 32
    # Value heads that share a key head are neighbours, except in GGUF, where the key heads take
    # turns. We keep that order, because a block of the output's weights may span two heads.
    gguf_head_order: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"{self.linear_num_key_heads} key heads cannot serve "
                f"{self.linear_num_value_heads} value heads equally"
            )

    def usual_layer_type(self, number: int) -> str:
        attends = (number + 1) % self.full_attention_interval == 0
        return FULL_ATTENTION if attends else LINEAR_ATTENTION

    @property
    def delta_heads(self) -> DeltaHeads:
        keys = self.linear_num_key_heads
        values = self.linear_num_value_heads
        if self.gguf_head_order:
            key_head_of = [head % keys for head in range(values)]
        else:
            key_head_of = [head // (values // keys) for head in range(values)]
        return DeltaHeads(keys, self.linear_key_head_dim, self.linear_value_head_dim, key_head_of)

    def has_bias(self, block: str) -> bool:
        return bool(self.attention_bias) and block != "mlp"

    def norm(self, name: str) -> Norm:
        return Norm(name, self.rms_norm_eps, gain_offset=1.0)

    def unsupported_feature(self) -> str | None:
        if not self.attn_output_gate:
            return "attention without attn_output_gate"
        if self.output_gate_type not in (None, "silu", "swish"):
            return f"the output_gate_type {self.output_gate_type}"
        if self.linear_conv_kernel_dim > MOST_TAPS:
            return f"a convolution over {self.linear_conv_kernel_dim} positions"
        return super().unsupported_feature()

    # The trace.

    def mix_tokens(self, graph: Graph, layer: Layer, x: Value) -> Value:
        if layer.type != LINEAR_ATTENTION:
            return super().mix_tokens(graph, layer, x)
        block = f"{layer.name}.linear_attn"
        heads = self.delta_heads
        norm = self.layer_norm(layer, self.names.attention_norm)
        qkv = graph.linear("delta qkv", x, {f"{block}.in_proj_qkv": heads.input_width}, norm=norm)
        convolved = graph.convolution(
            qkv,
            f"{block}.conv1d",
            self.linear_conv_kernel_dim,
            activation=ACTIVATIONS[self.hidden_act],
        )
        gate_width = heads.values * heads.value_size
        gate = graph.linear("delta gate", x, {f"{block}.in_proj_z": gate_width}, norm=norm)
        # An error in these stays in the state, and they are small.
        rates, decays = (
            graph.linear("delta rates", x, {name: heads.values}, norm=norm, role="keep_precision")
            for name in (f"{block}.in_proj_b", f"{block}.in_proj_a")
        )
        return graph.delta_net(
            convolved,
            heads,
            gate=gate,
            rates=rates,
            decays=decays,
            decay_scales=f"{block}.A",
            decay_biases=f"{block}.dt_bias",
            norm=Norm(f"{block}.norm", self.rms_norm_eps),  # Alone of the norms, it adds no 1.
        )

    def finish_layer(self, graph: Graph, layer: Layer, mixed: Value, x: Value) -> Value:
        if layer.type == FULL_ATTENTION:
            mixed = graph.linear(
                "attention gate",
                x,
                {f"{layer.name}.self_attn.gate_proj": mixed.width},
                norm=self.layer_norm(layer, self.names.attention_norm),
                bias=self.has_bias("qkv"),
                activation=Activation.SIGMOID,
                factor=mixed,
            )
        return super().finish_layer(graph, layer, mixed, x)

    def project(self, graph: Graph, layer: Layer, mixed: Value, residual: Value | None) -> Value:
        if layer.type != LINEAR_ATTENTION:
            return super().project(graph, layer, mixed, residual)
        output = {f"{layer.name}.linear_attn.out_proj": self.hidden_size}
        return graph.linear("delta output", mixed, output, residual=residual)

    # The files.

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        gguf.require_setting("attention.scale", 0)
        fields = super().gguf_fields(gguf) | gguf.settings(GGUF_KEYS)
        fields["gguf_head_order"] = True
        fields["attention_bias"] = any(name.endswith("attn_output.bias") for name in gguf.tensors)
        # The file counts the layers of the prediction head, which come last and are read apart.
        blocks = fields.get("num_hidden_layers")
        drafting = gguf.setting("nextn_predict_layers") or 0
        if type(blocks) is not int or type(drafting) is not int or not 0 <= drafting < blocks:
            raise CheckpointError(f"{gguf.path} is damaged: it gives no valid number of layers")
        layers = fields["num_hidden_layers"] = blocks - drafting
        recurrent = gguf.setting("attention.recurrent_layers")
        if isinstance(recurrent, list):
            fields["layer_types"] = [
                LINEAR_ATTENTION if each else FULL_ATTENTION for each in recurrent[:layers]
            ]
        return fields

    def gguf_tensors(self, gguf: GgufCheckpoint) -> dict[str, Tensor]:
        drafting = range(self.num_hidden_layers, gguf.setting("block_count"))
        tensors = qwen3_5_tensors.without_blocks(gguf.tensors, drafting)
        for layer in self.layers():
            block = f"blk.{layer.number}"
            if layer.type == LINEAR_ATTENTION:
                qwen3_5_tensors.unfuse_delta_net(tensors, block, self.delta_heads)
            else:
                qwen3_5_tensors.unfuse_attention(tensors, block, self.heads(layer))
        return tensors

    def gguf_modules(self) -> dict[str, str]:
        return super().gguf_modules() | qwen3_5_tensors.GGUF_MODULES

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        heads = self.heads(self.layers()[0])
        return qwen3_5_tensors.arrange(tensors, heads, from_gguf=self.gguf_head_order)
