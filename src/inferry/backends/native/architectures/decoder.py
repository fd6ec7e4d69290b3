"""The pre-norm decoder that Llama and most later families share."""

from typing import Any, ClassVar, NamedTuple, Self

import msgspec

from inferry.backends.native.architectures import gguf_conventions
from inferry.backends.native.architectures.fields import (
    ACTIVATIONS,
    Epsilon,
    LayerCount,
    Length,
    Positive,
    Size,
)
from inferry.backends.native.architectures.fused import split_module
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.rope import USUAL_KINDS, Base, Rope, Share
from inferry.backends.native.graph import Graph, Heads, Norm, ScaleGrowth, Value
from inferry.checkpoints import multimodal, readers
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor, Tensors
from inferry.core.errors import CheckpointError

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"


def window_types(slides: list[Any]) -> list[str]:
    """`layer_types`, from GGUF's list of whether each layer has a window."""
    return [SLIDING_ATTENTION if each else FULL_ATTENTION for each in slides]


class Layer(NamedTuple):
    """One layer of a decoder."""

    number: int
    name: str  # Its module in the checkpoint, such as model.layers.3.
    type: str  # As in transformers' `layer_types`.


class ModuleNames(NamedTuple):
    """What transformers calls the modules of a layer, and the norm after the last one."""

    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    qkv: str = "self_attn.qkv_proj"  # In a file that has those three as one.
    query_norm: str | None = None
    key_norm: str | None = None
    sinks: str | None = None
    attention_output: str = "self_attn.o_proj"
    attention_output_norm: str | None = None  # Before that projection.
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    gate_up: str = "mlp.gate_up_proj"  # In a file that has those two as one.
    down: str = "mlp.down_proj"
    down_norm: str | None = None  # Before that projection.
    final_norm: str = "norm"


class Decoder(msgspec.Struct, frozen=True, kw_only=True):
    """A model's configuration, which can trace the model into a graph.

    The fields are those of config.json. A family is a subclass that overrides what it does
    differently: names, defaults, what its layers are like, or a step of the trace. Every key that
    changes the result must be either followed, or named by `unsupported_feature`.
    """

    model_types: ClassVar[tuple[str, ...]]  # Of config.json. A GGUF file is given the first.
    gguf_architecture: ClassVar[str | None] = None
    names: ClassVar[ModuleNames] = ModuleNames()
    # Parts of tensors' names as some files spell them, each with the spelling that the trace uses.
    other_spellings: ClassVar[dict[str, str]] = {}
    known_layer_types: ClassVar[tuple[str, ...]] = (FULL_ATTENTION, SLIDING_ATTENTION)
    known_rope_kinds: ClassVar[tuple[str, ...]] = USUAL_KINDS
    allows_partial_rope: ClassVar[bool] = False  # Whether part of a head may be left unrotated.
    usual_rope: ClassVar[Rope] = Rope()  # For a configuration that describes none.
    # For a family whose image tokens have rows and columns: `mrope_section`, if none is given.
    usual_sections: ClassVar[tuple[int, ...]] = ()
    per_layer_keys: ClassVar[tuple[str, ...]] = ()  # Those of `per_layer_config` that it follows.

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Length = 2048
    original_max_position_embeddings: Positive | None = None
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Base = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    partial_rotary_factor: Share | None = None
    layer_types: list[str] | None = None
    is_causal: bool | None = True
    per_layer_config: dict[str, dict[str, Any]] | None = None  # By a layer's number.

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each layer")

    def for_context(self, context: int | None) -> Self:
        """The model as it runs with the context that was asked for, if that makes a difference."""
        return self

    # What the layers are like.

    def layers(self, root: str = "model") -> list[Layer]:
        layers = []
        for number in range(self.num_hidden_layers):
            kind = self.layer_types[number] if self.layer_types else self.usual_layer_type(number)
            layers.append(Layer(number, f"{root}.layers.{number}", kind))
        return layers

    def usual_layer_type(self, number: int) -> str:
        """For a configuration that has no `layer_types`."""
        return FULL_ATTENTION

    def layer_config(self, layer: Layer) -> dict[str, Any]:
        """The layer's entry in `per_layer_config`, whose keys may have leading zeros."""
        for key, entry in (self.per_layer_config or {}).items():
            if key.isdecimal() and int(key) == layer.number:
                return entry
        return {}

    def heads(self, layer: Layer) -> Heads:
        return Heads(
            self.num_attention_heads,
            self.num_key_value_heads or self.num_attention_heads,
            self.head_dim or self.hidden_size // self.num_attention_heads,
        )

    def rope(self, layer: Layer) -> Rope:
        newer = self.rope_parameters or Rope()
        rope = self.rope_scaling or self.rope_parameters or self.usual_rope
        trained = self.original_max_position_embeddings or rope.original_max_position_embeddings
        share = rope.partial_rotary_factor or newer.partial_rotary_factor
        sections = rope.mrope_section or newer.mrope_section or list(self.usual_sections)
        return msgspec.structs.replace(
            rope,
            mrope_section=sections if self.usual_sections else None,
            partial_rotary_factor=share or self.partial_rotary_factor,
            rope_theta=rope.rope_theta or newer.rope_theta or self.rope_theta,
            original_max_position_embeddings=trained,
        )

    def uses_rope(self, layer: Layer) -> bool:
        return True

    def window(self, layer: Layer) -> int | None:
        """How many positions a token sees in this layer, if not all."""
        return None

    def attention_scale(self, layer: Layer) -> float:
        return float(self.heads(layer).size ** -0.5)

    def scale_growth(self, layer: Layer) -> ScaleGrowth | None:
        """How that scale grows with the query's position, if it does."""
        return None

    def has_bias(self, block: str) -> bool:
        """Whether the `qkv`, `output` or `mlp` projections add a bias."""
        return False

    def norm(self, name: str) -> Norm:
        return Norm(name, self.rms_norm_eps)

    def mlp_width(self, layer: Layer) -> int:
        return self.intermediate_size

    @property
    def ties_embeddings(self) -> bool:
        return self.tie_word_embeddings

    @property
    def max_context(self) -> int:
        return max(self.rope(layer).reach(self.max_position_embeddings) for layer in self.layers())

    def unsupported_feature(self) -> str | None:
        """Something that the configuration asks for and the trace would not do."""
        if self.hidden_act not in ACTIVATIONS:
            return f"the activation {self.hidden_act}"
        if self.is_causal is False:
            return "attention that is not causal"
        for key, entry in (self.per_layer_config or {}).items():
            others = [name for name in entry if name not in self.per_layer_keys]
            if others or not key.isdecimal():
                return f"per_layer_config with {others[0] if others else key:.50}"
        for layer in self.layers():
            if feature := self._unsupported_in(layer):
                return feature
        return None

    def _unsupported_in(self, layer: Layer) -> str | None:
        heads = self.heads(layer)
        rope = self.rope(layer)
        if layer.type not in self.known_layer_types:
            return f"layers of the type {layer.type}"
        if heads.queries % heads.key_values or heads.size % 2 or not heads.size:
            return (
                f"{heads.queries} heads of size {heads.size} "
                f"over {heads.key_values} key-value heads"
            )
        if rope.kind not in self.known_rope_kinds:
            return f"{rope.kind} rope scaling"
        if rope.width(heads.size) != heads.size and not self.allows_partial_rope:
            return "partial rotary embeddings"
        return rope.unsupported_feature(heads.size)

    # The trace.

    def trace(
        self, graph: Graph, root: str = "model", *, gives_states: bool = False, deepstack: int = 0
    ) -> Value:
        """From tokens to logits. The graph's input has the embeddings that a tower supplies.

        A prediction head needs the model to give its final states too. A tower may have further
        features, which are added after each of the first `deepstack` layers.
        """
        embedding, head = self.vocabulary_modules(graph, root)
        layers = self.layers(root)
        x = self.embed(graph, embedding)
        for layer in layers[:deepstack]:
            x = graph.add_supplied(self.trace_layers(graph, [layer], x), part=1 + layer.number)
        x = self.trace_layers(graph, layers[deepstack:], x)
        norm = self.norm(f"{root}.{self.names.final_norm}")
        if gives_states:
            x = graph.give_states(x, norm)
        return self.output_head(graph, head, x, norm)

    def vocabulary_modules(self, graph: Graph, root: str = "model") -> tuple[str, str]:
        """The embedding and the output head."""
        embedding = f"{root}.embed_tokens"
        head = "lm_head"
        # Either of a tied pair may be the one that is stored. If both are, they may differ.
        if self.ties_embeddings and f"{head}.weight" not in graph.tensors:
            head = embedding
        elif self.ties_embeddings and f"{embedding}.weight" not in graph.tensors:
            embedding = head
        return embedding, head

    def trace_layers(self, graph: Graph, layers: list[Layer], x: Value) -> Value:
        for layer in layers:
            mixed = self.mix_tokens(graph, layer, x)
            if layer.number == self.num_hidden_layers - 1:
                # The cache is complete: from here on, only rows with wanted logits matter.
                mixed = graph.select_outputs(mixed)
                x = graph.select_outputs(x)
            x = self.finish_layer(graph, layer, mixed, x)
        return x

    def embed(self, graph: Graph, name: str) -> Value:
        rows = graph.embed(name, self.vocab_size, self.hidden_size, has_gaps=True)
        return graph.add_supplied(rows)

    def mix_tokens(self, graph: Graph, layer: Layer, x: Value) -> Value:
        """The part of a layer that looks at earlier tokens: attention, before its projection."""
        names = self.names
        heads = self.heads(layer)
        rotary = self.rotary_table(graph, layer)
        qkv = graph.linear(
            "qkv",
            x,
            self.qkv_modules(layer),
            norm=self.layer_norm(layer, names.attention_norm),
            bias=self.has_bias("qkv"),
        )
        return graph.attention(
            qkv,
            heads,
            rotary=rotary,
            window=self.window(layer),
            scale=self.attention_scale(layer),
            scale_growth=self.scale_growth(layer),
            query_norm=self.layer_norm(layer, names.query_norm),
            key_norm=self.layer_norm(layer, names.key_norm),
            sinks=f"{layer.name}.{names.sinks}" if names.sinks else None,
        )

    def qkv_modules(self, layer: Layer) -> dict[str, int]:
        """The three projections, each with its number of outputs."""
        heads = self.heads(layer)
        return {
            f"{layer.name}.{self.names.query}": heads.queries * heads.size,
            f"{layer.name}.{self.names.key}": heads.key_values * heads.size,
            f"{layer.name}.{self.names.value}": heads.key_values * heads.size,
        }

    def rotary_table(self, graph: Graph, layer: Layer) -> Value | None:
        if not self.uses_rope(layer):
            return None
        head_size = self.heads(layer).size
        rope = self.rope(layer)
        frequencies, scale = rope.table(head_size, self.max_position_embeddings)
        return graph.rotary_table(frequencies, scale, rope.axes(head_size))

    def finish_layer(self, graph: Graph, layer: Layer, mixed: Value, x: Value) -> Value:
        """The rest of a layer, which treats each token alone."""
        x = self.project(graph, layer, mixed, residual=x)
        return self.feed_forward(graph, layer, x, residual=x)

    def project(self, graph: Graph, layer: Layer, mixed: Value, residual: Value | None) -> Value:
        return graph.linear(
            "attention output",
            mixed,
            {f"{layer.name}.{self.names.attention_output}": self.hidden_size},
            norm=self.layer_norm(layer, self.names.attention_output_norm),
            bias=self.has_bias("output"),
            residual=residual,
        )

    def feed_forward(self, graph: Graph, layer: Layer, x: Value, residual: Value | None) -> Value:
        names = self.names
        hidden = graph.gated_linear(
            "gate and up",
            x,
            f"{layer.name}.{names.gate}",
            f"{layer.name}.{names.up}",
            self.mlp_width(layer),
            activation=ACTIVATIONS[self.hidden_act],
            norm=self.layer_norm(layer, names.mlp_norm),
            bias=self.has_bias("mlp"),
        )
        return graph.linear(
            "down",
            hidden,
            {f"{layer.name}.{names.down}": self.hidden_size},
            norm=self.layer_norm(layer, names.down_norm),
            bias=self.has_bias("mlp"),
            residual=residual,
        )

    def output_head(self, graph: Graph, name: str, x: Value, norm: Norm) -> Value:
        return graph.linear("output head", x, {name: self.vocab_size}, norm=norm, role="vocabulary")

    def layer_norm(self, layer: Layer, module: str | None) -> Norm | None:
        """One of a layer's norms, if the family has it."""
        return self.norm(f"{layer.name}.{module}") if module else None

    # GGUF.

    @classmethod
    def reads_gguf(cls, gguf: GgufCheckpoint) -> bool:
        return gguf.architecture == cls.gguf_architecture

    @classmethod
    def from_gguf(cls, gguf: GgufCheckpoint) -> Self:
        fields = cls.gguf_fields(gguf) | {"model_type": cls.model_types[0]}
        keys = {field.name: field.encode_name for field in msgspec.structs.fields(cls)}
        try:
            return msgspec.convert({keys[name]: value for name, value in fields.items()}, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{gguf.path} is damaged: {error}") from None

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        """Values for this class's fields, from a file's metadata."""
        fields = gguf_conventions.common_fields(gguf)
        if not cls.allows_partial_rope:
            gguf.require_setting("rope.dimension_count", fields["head_dim"])
        return fields

    def gguf_tensors(self, gguf: GgufCheckpoint) -> dict[str, Tensor]:
        """The tensors that the model runs, still under GGUF's names."""
        return gguf.tensors

    def gguf_modules(self) -> dict[str, str]:
        """The modules, by what a GGUF file calls them. `{}` stands for a layer's number."""
        names = self.names
        modules = {
            "token_embd": "model.embed_tokens",
            "output_norm": f"model.{names.final_norm}",
            "output": "lm_head",
        }
        in_layers = {
            "attn_norm": names.attention_norm,
            "attn_q": names.query,
            "attn_k": names.key,
            "attn_v": names.value,
            "attn_qkv": names.qkv,
            "attn_q_norm": names.query_norm,
            "attn_k_norm": names.key_norm,
            "attn_output": names.attention_output,
            "ffn_norm": names.mlp_norm,
            "ffn_gate": names.gate,
            "ffn_up": names.up,
            "ffn_down": names.down,
        }
        return modules | gguf_conventions.in_layers(in_layers)

    def undo_gguf_conversion(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor with the values that transformers has, where the converter changes them."""
        return tensor

    def open_tensors(self, checkpoint: Checkpoint) -> Tensors:
        """The weights, under transformers' names whatever the kind of file."""
        if isinstance(checkpoint, GgufCheckpoint):
            stored = self.gguf_tensors(checkpoint)
            named = gguf_conventions.rename_tensors(checkpoint, stored, self.gguf_modules())
        else:
            named = multimodal.text_tensors(readers.open_tensors(checkpoint).stored)
        tensors = {self._usual_spelling(name): tensor for name, tensor in named.items()}
        self._split_fused(tensors)
        if isinstance(checkpoint, GgufCheckpoint):
            tensors = {
                name: self.undo_gguf_conversion(name, tensor) for name, tensor in tensors.items()
            }
        return Tensors(checkpoint.source, self.arrange_tensors(tensors))

    def _usual_spelling(self, name: str) -> str:
        for other, usual in self.other_spellings.items():
            name = name.replace(other, usual)
        return name

    def _split_fused(self, tensors: dict[str, Tensor]) -> None:
        """Phi-3 fuses its projections, and llama.cpp's converter can fuse any family's."""
        names = self.names
        for layer in self.layers():
            split_module(tensors, f"{layer.name}.{names.qkv}", self.qkv_modules(layer))
            gate_and_up = (f"{layer.name}.{names.gate}", f"{layer.name}.{names.up}")
            widths = dict.fromkeys(gate_and_up, self.mlp_width(layer))
            split_module(tensors, f"{layer.name}.{names.gate_up}", widths)

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Splits or joins tensors, where the files' are not those that the trace names."""
        return tensors
