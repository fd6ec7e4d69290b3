"""The vision transformer that the towers share, traced as passes over a tile's patches."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.backends.native.architectures.fields import ACTIVATIONS, Epsilon, LayerCount, Size
from inferry.backends.native.architectures.fused import split_module
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.graph import Graph, Heads, Norm, Value
from inferry.backends.native.panels import Floats
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor
from inferry.media.pixels import Preparation

COLOURS = 3
SmallSize = Annotated[int, msgspec.Meta(gt=0, le=2**8)]
Ids = NDArray[np.int64]
Written = Literal["states", "rotary", "keys", "embedding"]

GGUF_KEYS = {
    "hidden_size": "vision.embedding_length",
    "intermediate_size": "vision.feed_forward_length",
    "num_hidden_layers": "vision.block_count",
    "num_attention_heads": "vision.attention.head_count",
    "patch_size": "vision.patch_size",
    "layer_norm_eps": "vision.attention.layer_norm_epsilon",
}
GGUF_PIXEL_KEYS = {"image_mean": "vision.image_mean", "image_std": "vision.image_std"}


class TowerNames(NamedTuple):
    """What transformers calls a tower's modules. Those of a layer are within `layer`."""

    patches: str
    positions: str
    final_norm: str
    layer: str  # With `{}` for its number.
    attention_norm: str
    attention: str  # It has `q_proj`, `k_proj` and `v_proj`, or those three as `qkv`.
    attention_output: str
    mlp_norm: str
    up: str
    down: str


class Places(NamedTuple):
    """Where some patches lie, in the form that a tower's ops take."""

    ids: list[Ids]  # The run's other lists of ids.
    shares: Floats | None = None  # For a tower that blends rows of its position table.


class Pass(NamedTuple):
    """Ops that must have run for all of a tile's patches before the next pass begins."""

    first_op: int
    end_op: int
    writes: Written
    output: Value
    part: int = 0  # Of an embedding. The first replaces a token's own, and the rest are deepstack.


class TowerTrace:
    """A tower's graph, with its inputs and its passes. Every input has a row for each patch."""

    def __init__(self, graph: Graph, tower: "VisionTransformer") -> None:
        self.graph = graph
        self.pixels = graph.input(COLOURS * tower.patch_size**2)
        self.shares = graph.input(4)
        self.rotary = graph.input(tower.heads.size)
        self.states = graph.input(tower.hidden_size)  # What the last pass that wrote them gave.
        self.passes: list[Pass] = []

    def end_pass(self, writes: Written, output: Value, part: int = 0) -> None:
        first_op = self.passes[-1].end_op if self.passes else 0
        self.graph.output(output)
        self.graph.pause()
        self.passes.append(Pass(first_op, self.graph.pauses[-1], writes, output, part))


class VisionTransformer(msgspec.Struct, frozen=True, kw_only=True):
    """A tower's configuration, which can trace the tower into a graph.

    The fields are those of `vision_config`. A family is a subclass, which says how its patches
    know their places, and how a square of them becomes a token.
    """

    wrapper_types: ClassVar[tuple[str, ...]]  # The `model_type` of a whole model that has it.
    gguf_projector: ClassVar[str]
    gguf_decoders: ClassVar[tuple[str, ...]]  # The GGUF architectures that it goes with.
    names: ClassVar[TowerNames]
    prefixes: ClassVar[tuple[str, ...]]  # Of its tensors' names in safetensors files.
    preparation_type: ClassVar[type[Preparation]]
    places_by_grid: ClassVar[bool] = False  # Whether its tokens have rows and columns.

    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 16
    num_channels: Size = COLOURS
    patch_size: SmallSize = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6
    square_side: SmallSize = 2  # In patches. A square of them makes one token.

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        return Heads(count, count, self.hidden_size // count)

    @property
    def deepstack_count(self) -> int:
        """How many of a decoder's first layers it has further features for."""
        return 0

    def unsupported_feature(self) -> str | None:
        if self.hidden_act not in ACTIVATIONS or self.num_channels != COLOURS:
            return f"a tower with {self.hidden_act} on {self.num_channels} channels"
        if self.hidden_size % self.num_attention_heads:
            return "a tower whose heads do not divide evenly"
        return None

    def fits(self, preparation: Preparation) -> bool:
        """Whether it takes the tiles that this gives."""
        raise NotImplementedError

    def places(self, rows: Ids, columns: Ids, grid: tuple[int, int]) -> Places:
        """For patches in these rows and columns, of a tile with so many of each."""
        raise NotImplementedError

    # The trace.

    def trace(self, graph: Graph, token_width: int) -> TowerTrace:
        """Patches come square by square, so that those of one token are neighbours."""
        trace = TowerTrace(graph, self)
        x = graph.linear(
            "patches",
            trace.pixels,
            {self.names.patches: self.hidden_size},
            bias=True,
            residual=self.embed_places(trace),
            role="keep_precision",
            kernel=(COLOURS, self.patch_size, self.patch_size),
        )
        trace.end_pass("states", x)
        rotary = self.trace_rotary_table(trace)
        for number in range(self.num_hidden_layers):
            self._trace_layer(trace, self.names.layer.format(number), rotary)
            self.trace_deepstack(trace, number, token_width)
        joined = graph.normalize(
            trace.states, self.norm(self.names.final_norm), self.square_side**2
        )
        trace.end_pass("embedding", self.project(graph, joined, token_width))
        return trace

    def embed_places(self, trace: TowerTrace) -> Value:
        raise NotImplementedError

    def trace_rotary_table(self, trace: TowerTrace) -> Value | None:
        return None

    def trace_deepstack(self, trace: TowerTrace, layer: int, token_width: int) -> None:
        """Gives the decoder features from the states after this layer, if the family does."""

    def project(self, graph: Graph, joined: Value, token_width: int) -> Value:
        """From a square's final states, side by side, to a token's embedding."""
        raise NotImplementedError

    def norm(self, name: str) -> Norm:
        return Norm(name, self.layer_norm_eps, centred=True)

    def _trace_layer(self, trace: TowerTrace, layer: str, rotary: Value | None) -> None:
        """Every patch sees all others, so one pass stores the keys and values for the next."""
        graph, x, names, width = trace.graph, trace.states, self.names, self.hidden_size
        norm = self.norm(f"{layer}.{names.attention_norm}")
        query, key, value = self._qkv_modules(layer)
        keys_and_values = graph.linear("qkv", x, {key: width, value: width}, norm=norm, bias=True)
        trace.end_pass("keys", graph.store_patches(keys_and_values, self.heads, rotary))

        queries = graph.linear("qkv", x, {query: width}, norm=norm, bias=True)
        attended = graph.attend_to_patches(queries, self.heads, rotary)
        output = {f"{layer}.{names.attention_output}": width}
        x = graph.linear("attention output", attended, output, bias=True, residual=x)
        hidden = graph.linear(
            "up",
            x,
            {f"{layer}.{names.up}": self.intermediate_size},
            norm=self.norm(f"{layer}.{names.mlp_norm}"),
            bias=True,
            activation=ACTIVATIONS[self.hidden_act],
        )
        x = graph.linear("down", hidden, {f"{layer}.{names.down}": width}, bias=True, residual=x)
        trace.end_pass("states", x)

    def _qkv_modules(self, layer: str) -> list[str]:
        return [f"{layer}.{self.names.attention}.{part}_proj" for part in "qkv"]

    # The files.

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """`config` is the whole model's."""
        return msgspec.convert(config["vision_config"], cls)

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        """Values for this class's fields, from the metadata of an `mmproj` file."""
        gguf.require_setting("use_silu", False)
        return gguf.settings(GGUF_KEYS)

    def gguf_preparation(self, gguf: GgufCheckpoint) -> Fields:
        """What preprocessor_config.json would hold."""
        return gguf.settings(GGUF_PIXEL_KEYS)

    def gguf_modules(self) -> dict[str, str]:
        """The modules, by what an `mmproj` file calls them."""
        names = self.names
        modules = {
            "v.patch_embd": names.patches,
            "v.position_embd": names.positions,
            "v.post_ln": names.final_norm,
        }
        in_layers = {
            "ln1": names.attention_norm,
            "attn_qkv": f"{names.attention}.qkv",
            "attn_q": f"{names.attention}.q_proj",
            "attn_k": f"{names.attention}.k_proj",
            "attn_v": f"{names.attention}.v_proj",
            "attn_out": names.attention_output,
            "ln2": names.mlp_norm,
            "ffn_up": names.up,
            "ffn_down": names.down,
        }
        for number in range(self.num_hidden_layers):
            for stored, module in in_layers.items():
                modules[f"v.blk.{number}.{stored}"] = f"{names.layer.format(number)}.{module}"
        return modules

    def gguf_tensors(self, gguf: GgufCheckpoint) -> dict[str, Tensor]:
        """The tensors that the tower runs, still under GGUF's names."""
        return gguf.tensors

    def usual_spelling(self, name: str) -> str:
        """The name that the trace gives to a tensor of a safetensors file."""
        return name

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Splits or joins tensors, where the files' are not those that the trace names."""
        for number in range(self.num_hidden_layers):
            layer = self.names.layer.format(number)
            parts = dict.fromkeys(self._qkv_modules(layer), self.hidden_size)
            split_module(tensors, f"{layer}.{self.names.attention}.qkv", parts)
        return tensors
