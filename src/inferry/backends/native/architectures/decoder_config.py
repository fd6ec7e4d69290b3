"""What a decoder is like, as its configuration describes it."""

from typing import Any, ClassVar, NamedTuple, Self

import msgspec

from inferry.backends.native.architectures.fields import (
    ACTIVATIONS,
    Epsilon,
    LayerCount,
    Length,
    Positive,
    Size,
)
from inferry.backends.native.architectures.rope import USUAL_KINDS, Base, Rope, Share
from inferry.backends.native.graph import Heads, Norm, ScaleGrowth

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


class DecoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of config.json, and what they say of each layer."""

    model_types: ClassVar[tuple[str, ...]]  # Of config.json. A GGUF file is given the first.
    names: ClassVar[ModuleNames] = ModuleNames()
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

    def qkv_modules(self, layer: Layer) -> dict[str, int]:
        """The three projections, each with its number of outputs."""
        heads = self.heads(layer)
        return {
            f"{layer.name}.{self.names.query}": heads.queries * heads.size,
            f"{layer.name}.{self.names.key}": heads.key_values * heads.size,
            f"{layer.name}.{self.names.value}": heads.key_values * heads.size,
        }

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
