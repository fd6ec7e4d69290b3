"""Gemma 4's text model, in all its sizes.

Beyond Gemma 3, its global layers have wider heads. The small sizes also give each layer an input
of its own, and their later layers read the keys and values of earlier ones. The 26B has experts
beside each MLP.
"""

import math
from typing import Annotated, ClassVar

import msgspec

from inferry.backends.native.architectures import gemma4_files, mixture
from inferry.backends.native.architectures.decoder_config import FULL_ATTENTION, Layer
from inferry.backends.native.architectures.fields import ACTIVATIONS, Length, Size
from inferry.backends.native.architectures.fused import split_module
from inferry.backends.native.architectures.gemma3 import Gemma3
from inferry.backends.native.architectures.gemma4_files import (
    INPUT_NORM,
    INPUT_PROJECTION,
    INPUT_TABLE,
)
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.mixture import ExpertCount
from inferry.backends.native.architectures.rope import Rope
from inferry.backends.native.graph import Graph, Heads, Norm, Router, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor

Count = Annotated[int, msgspec.Meta(ge=0, le=2**14)]


class HeadShape(msgspec.Struct, frozen=True):
    """Where a layer's heads differ from the model's usual ones."""

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4(Gemma3, frozen=True, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4_text",)
    gguf_architecture: ClassVar[str | None] = "gemma4"
    known_rope_kinds = (*Gemma3.known_rope_kinds, "proportional")
    other_spellings = gemma4_files.OTHER_SPELLINGS
    per_layer_keys = HeadShape.__struct_fields__

    vocab_size: Size = 262144
    sliding_window: Length | None = 512
    rope_parameters: Rope | None = msgspec.field(
        default_factory=lambda: Rope(
            full_attention=Rope(rope_type="proportional", partial_rotary_factor=0.25)
        )
    )
    # The global layers' heads, as they were published. Newer files have `per_layer_config`.
    global_head_dim: Size | None = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False  # Whether global layers take their keys as values.
    # So many of the last layers have no keys and values of their own.
    num_kv_shared_layers: Count | None = None
    kv_sharing_modes: list[str | None] | None = None  # Or those that are marked "reuse".
    use_double_wide_mlp: bool = False  # In those layers.
    hidden_size_per_layer_input: Count | None = 256
    vocab_size_per_layer_input: int | None = 262144
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: ExpertCount | None = None
    moe_intermediate_size: Size | None = None
    expert_intermediate_size: Size | None = None  # Its first spelling.

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = self.layers()
        own_types = {layer.type for layer in layers if not self.shares_keys(layer)}
        if own_types != {layer.type for layer in layers}:
            raise ValueError("a layer that shares keys needs an earlier one of its type")
        for layer in layers:
            self.heads(layer)  # It checks the layer's entry in `per_layer_config`.
        if self.enable_moe_block:
            if not (self.num_experts and self.top_k_experts and self.expert_width):
                raise ValueError("num_experts, top_k_experts or moe_intermediate_size is missing")
            mixture.check_choice(self.num_experts, self.top_k_experts)

    # What the layers are like.

    def layers(self, root: str = "model") -> list[Layer]:
        """The last layer is global, whatever the configuration says."""
        *earlier, last = super().layers(root)
        return [*earlier, last._replace(type=FULL_ATTENTION)]

    @property
    def layers_with_keys(self) -> int:
        shared = self.num_kv_shared_layers or (self.kv_sharing_modes or []).count("reuse")
        return self.num_hidden_layers - shared

    def shares_keys(self, layer: Layer) -> bool:
        return layer.number >= self.layers_with_keys

    def uses_keys_as_values(self, layer: Layer) -> bool:
        return self.attention_k_eq_v and layer.type == FULL_ATTENTION

    def heads(self, layer: Layer) -> Heads:
        usual = super().heads(layer)
        own = HeadShape()
        if self.per_layer_config is not None:
            own = msgspec.convert(self.layer_config(layer), HeadShape)
        elif self.uses_keys_as_values(layer):
            own = HeadShape(self.global_head_dim, self.num_global_key_value_heads)
        elif layer.type == FULL_ATTENTION:
            own = HeadShape(self.global_head_dim)
        key_values = own.num_key_value_heads or usual.key_values
        return Heads(usual.queries, key_values, own.head_dim or usual.size)

    def norm(self, name: str) -> Norm:
        return Norm(name, self.rms_norm_eps)

    def mlp_width(self, layer: Layer) -> int:
        is_double = self.use_double_wide_mlp and self.shares_keys(layer)
        return 2 * self.intermediate_size if is_double else self.intermediate_size

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size or self.expert_intermediate_size or 0

    def unsupported_feature(self) -> str | None:
        layers = self.layers()
        if self.hidden_size_per_layer_input and self.input_vocab_size < self.vocab_size:
            return "a vocab_size_per_layer_input that leaves tokens out"
        if self.kv_sharing_modes:
            marked = [mode == "reuse" for mode in self.kv_sharing_modes]
            if marked != [self.shares_keys(layer) for layer in layers]:
                return "kv_sharing_modes that share keys in other layers than the last"
        kinds = {(layer.type, self.heads(layer)) for layer in layers}
        if len(kinds) != len(dict(kinds)):
            return "per_layer_config with different heads in layers of one type"
        return super().unsupported_feature()

    # The trace.

    def trace_layers(self, graph: Graph, layers: list[Layer], x: Value) -> Value:
        embedded = x
        table = self.input_table(graph)
        last_with_keys = self.layers_with_keys - 1
        inputs = self.layer_inputs(graph, layers[:last_with_keys], embedded, table)
        sources: dict[str, Value] = {}  # The last attention that kept its keys, by layer type.
        for layer in layers:
            if self.shares_keys(layer):
                attended = self.attend_to_shared_keys(graph, layer, x, sources[layer.type])
            else:
                attended = sources[layer.type] = self.mix_tokens(graph, layer, x)
            if layer.number == last_with_keys:
                # The cache is complete. In E2B, two thirds of the work are still to come, and
                # only the rows with wanted logits need it.
                attended, x, embedded = map(graph.select_outputs, (attended, x, embedded))
                if table:
                    table = graph.select_outputs(table)
                inputs = self.layer_inputs(graph, layers[last_with_keys:], embedded, table)
            x = self.finish_layer(graph, layer, attended, x)
            if inputs:
                x = self.add_layer_input(graph, layer, x, inputs[layer.number])
            if f"{layer.name}.layer_scalar" in graph.tensors:
                x = graph.scale_by(x, f"{layer.name}.layer_scalar")
        return x

    def mix_tokens(self, graph: Graph, layer: Layer, x: Value) -> Value:
        projections = self.qkv_modules(layer)
        if self.uses_keys_as_values(layer):
            del projections[f"{layer.name}.{self.names.value}"]
        norm = self.layer_norm(layer, self.names.attention_norm)
        return graph.attention(
            graph.linear("qkv", x, projections, norm=norm, bias=self.has_bias("qkv")),
            self.heads(layer),
            rotary=self.rotary_table(graph, layer),
            window=self.window(layer),
            scale=1.0,
            query_norm=self.layer_norm(layer, self.names.query_norm),
            key_norm=self.layer_norm(layer, self.names.key_norm),
            value_norm=Norm(None, self.rms_norm_eps),
            keys_as_values=self.uses_keys_as_values(layer),
        )

    def attend_to_shared_keys(self, graph: Graph, layer: Layer, x: Value, source: Value) -> Value:
        heads = self.heads(layer)
        projection = {f"{layer.name}.{self.names.query}": heads.queries * heads.size}
        norm = self.layer_norm(layer, self.names.attention_norm)
        return graph.attention(
            graph.linear("qkv", x, projection, norm=norm, bias=self.has_bias("qkv")),
            heads,
            rotary=self.rotary_table(graph, layer),
            window=self.window(layer),
            scale=1.0,
            query_norm=self.layer_norm(layer, self.names.query_norm),
            keys_from=source,
        )

    def feed_forward(self, graph: Graph, layer: Layer, x: Value, residual: Value | None) -> Value:
        """The experts work beside the MLP, and each side has a norm before and after it."""
        if not self.enable_moe_block:
            return super().feed_forward(graph, layer, x, residual)
        assert self.num_experts, "it was checked"
        assert self.top_k_experts, "it was checked"
        assert residual is None, "the sum has a norm of its own"
        name = layer.name
        dense = super().feed_forward(graph, layer, x, residual=None)
        router = Router(self.top_k_experts, expert_scales=f"{name}.router.per_expert_scale")
        router_norm = self.norm(f"{name}.router.norm")
        sparse = graph.experts(
            x,
            mixture.route(
                graph, x, f"{name}.router.proj", self.num_experts, router, norm=router_norm
            ),
            f"{name}.experts",
            self.expert_width,
            activation=ACTIVATIONS[self.hidden_act],
            norm=self.norm(f"{name}.pre_feedforward_layernorm_2"),
        )
        return graph.add(
            graph.normalize(dense, self.norm(f"{name}.post_feedforward_layernorm_1")),
            graph.normalize(sparse, self.norm(f"{name}.post_feedforward_layernorm_2")),
        )

    # Per-layer inputs. Each is (a part of the token's row in a second table + a projection of
    # its embedding) / √2. The table's scale and the norm's weight take in the √2.

    @property
    def input_vocab_size(self) -> int:
        return self.vocab_size_per_layer_input or 0

    def input_table(self, graph: Graph) -> Value | None:
        """Each token's row, which has all the layers' parts side by side."""
        width = self.hidden_size_per_layer_input
        if not width:
            return None
        rows = graph.embed(INPUT_TABLE, self.input_vocab_size, self.num_hidden_layers * width)
        return graph.scale(rows, math.sqrt(width / 2))

    def layer_inputs(
        self, graph: Graph, layers: list[Layer], embedded: Value, table: Value | None
    ) -> dict[int, Value]:
        """The inputs of these layers, by their numbers."""
        width = self.hidden_size_per_layer_input
        if not (layers and table and width):
            return {}
        modules = {f"{INPUT_PROJECTION}.{layer.number}": width for layer in layers}
        projected = graph.linear("per-layer inputs", embedded, modules)
        projected = graph.scale(projected, self.hidden_size**-0.5)
        inputs = {}
        for index, layer in enumerate(layers):
            part = graph.slice(projected, index * width, width)
            inputs[layer.number] = graph.add(
                graph.normalize(part, self.norm(INPUT_NORM)),
                graph.slice(table, layer.number * width, width),
            )
        return inputs

    def add_layer_input(self, graph: Graph, layer: Layer, x: Value, own_input: Value) -> Value:
        gated = graph.linear(
            "per-layer gate",
            x,
            {f"{layer.name}.per_layer_input_gate": own_input.width},
            activation=ACTIVATIONS[self.hidden_act],
            factor=own_input,
        )
        projection = {f"{layer.name}.per_layer_projection": self.hidden_size}
        projected = graph.linear("per-layer projection", gated, projection)
        norm = self.norm(f"{layer.name}.post_per_layer_input_norm")
        return graph.add(x, graph.normalize(projected, norm))

    # The files.

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        return gemma4_files.gguf_fields(gguf, super().gguf_fields(gguf))

    def gguf_modules(self) -> dict[str, str]:
        return super().gguf_modules() | gemma4_files.GGUF_MODULES

    def undo_gguf_conversion(self, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = mixture.stack_experts(tensors)
        for layer in self.layers():
            if self.shares_keys(layer):  # Some files have these all the same.
                for module in (self.names.key, self.names.value, self.names.key_norm):
                    tensors.pop(f"{layer.name}.{module}.weight", None)
                    tensors.pop(f"{layer.name}.{module}.bias", None)
            # The router's scale, over √width, is in effect the weight of its norm.
            if scale := tensors.pop(f"{layer.name}.router.scale", None):
                gain = scale.mapped(lambda values: values / math.sqrt(self.hidden_size))
                tensors[f"{layer.name}.router.norm.weight"] = gain
        if width := self.hidden_size_per_layer_input:
            parts = {f"{INPUT_PROJECTION}.{layer.number}": width for layer in self.layers()}
            split_module(tensors, INPUT_PROJECTION, parts)
            if weight := tensors.get(f"{INPUT_NORM}.weight"):
                tensors[f"{INPUT_NORM}.weight"] = weight.mapped(lambda gain: gain / math.sqrt(2))
        return tensors


class Gemma4Unified(Gemma4, frozen=True, kw_only=True):
    """The 12B, which has other defaults. In GGUF it is a Gemma 4 like the rest."""

    model_types = ("gemma4_unified_text",)
    gguf_architecture = None

    max_position_embeddings: Length = 262144
    sliding_window: Length | None = 1024
    hidden_size_per_layer_input: Count | None = None
