"""The post-norm encoder that BERT and its relatives share."""

from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.backends.native.architectures import encoder_files
from inferry.backends.native.architectures.fields import ACTIVATIONS, Epsilon, LayerCount, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.graph import Activation, Graph, Heads, Norm, Value
from inferry.checkpoints import readers
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.kinds import Head
from inferry.checkpoints.tensors import Tensor, Tensors
from inferry.core.errors import CheckpointError

POSITIONS, TYPES = 0, 1  # Indices into the `other_ids` that a plan is run with.


class LayerNames(NamedTuple):
    """What the checkpoint calls a layer's modules, and the norm before the first layer."""

    stack: str  # The list of the layers.
    qkv: tuple[str, ...]  # Three modules, or one that has them all.
    output: str
    attention_norm: str
    up: str
    down: str
    output_norm: str
    gate: str | None = None
    embedding_norm: str = "embeddings.LayerNorm"


class EncoderTrace(NamedTuple):
    """What a trace leaves for a run to do."""

    output: Value
    # For a head on the mean of a text's vectors: the graph gives the `vectors` and pauses, and
    # goes on from their `means`.
    vectors: Value | None = None
    means: Value | None = None


class Encoder(msgspec.Struct, frozen=True, kw_only=True):
    """A model's configuration, which can trace the model into a graph.

    The fields are those of config.json. A family is a subclass with its own names and heads.
    """

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    position_embedding_type: str = "absolute"
    is_decoder: bool = False

    model_types: ClassVar[tuple[str, ...]]
    root: ClassVar[str]  # The encoder's module in a model with a head.
    names: ClassVar[LayerNames]
    has_bias: ClassVar[bool] = True  # Whether the layers' projections add one.
    has_position_table: ClassVar[bool] = True
    # The two layers that classify a sequence by its first token, and what stands between them.
    sequence_head: ClassVar[tuple[str, Activation, str]]

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def token_types(self) -> int:
        return self.type_vocab_size

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        return Heads(count, count, self.hidden_size // count)

    def positions(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.arange(len(tokens))

    def classified_token(self, tokens: NDArray[np.int64]) -> int:
        """The position of the token whose vector a sequence head reads."""
        return 0

    def unsupported_feature(self) -> str | None:
        if self.hidden_act not in ACTIVATIONS:
            return f"the activation {self.hidden_act}"
        if self.has_position_table and self.position_embedding_type != "absolute":
            return f"{self.position_embedding_type} position embeddings"
        if self.hidden_size % self.num_attention_heads:
            return f"{self.num_attention_heads} heads over a width of {self.hidden_size}"
        return "causal attention" if self.is_decoder else None

    # The trace.

    def trace(self, graph: Graph, head: Head | None, labels: int) -> EncoderTrace:
        """Records the model's ops. Without a head, the result is each token's vector."""
        root = self.root_in(graph.tensors)
        x = self.embed(graph, root)
        for layer in range(self.num_hidden_layers):
            name = f"{root}{self.names.stack}.{layer}"
            attended = self.attend(graph, self.project_qkv(graph, name, x))
            if head == "sequence" and layer == self.num_hidden_layers - 1:
                # The head reads only each first token, so the others can stop here.
                attended = graph.select_outputs(attended)
                x = graph.select_outputs(x)
            x = self.finish_layer(graph, name, attended, x)
        if head is None:
            return EncoderTrace(x)
        # A head is a thousandth of the work, and nothing after it averages its errors out.
        last = "qa_outputs" if head == "span" else "classifier"
        if head == "sequence":
            first, activation, last = self.sequence_head
            pooler = {first.format(root=root): self.hidden_size}
            x = graph.linear("head", x, pooler, bias=True, activation=activation, role="exact")
        return EncoderTrace(graph.linear("head", x, {last: labels}, bias=True, role="exact"))

    def root_in(self, tensors: Tensors) -> str:
        """What the names of the encoder's own tensors begin with."""
        is_bare = f"{self.names.embedding_norm}.weight" in tensors
        return "" if is_bare else f"{self.root}."

    def embed(self, graph: Graph, root: str) -> Value:
        name, width = f"{root}embeddings", self.hidden_size
        x = graph.embed(f"{name}.word_embeddings", self.vocab_size, width, role="keep_precision")
        tables = []
        if self.has_position_table:
            tables.append(("position", self.max_position_embeddings, POSITIONS))
        if self.token_types:
            tables.append(("token_type", self.token_types, TYPES))
        for table, rows, ids in tables:
            x = graph.embed(
                f"{name}.{table}_embeddings",
                rows,
                width,
                residual=x,
                ids=ids,
                role="keep_precision",
            )
        return graph.normalize(x, self.norm(f"{root}{self.names.embedding_norm}"))

    def project_qkv(self, graph: Graph, name: str, x: Value) -> Value:
        rows = 3 * self.hidden_size // len(self.names.qkv)
        projections = {f"{name}.{part}": rows for part in self.names.qkv}
        return graph.linear("qkv", x, projections, bias=self.has_bias)

    def attend(self, graph: Graph, qkv: Value) -> Value:
        return graph.attention(qkv, self.heads, causal=False)

    def finish_layer(self, graph: Graph, name: str, attended: Value, x: Value) -> Value:
        names, bias = self.names, self.has_bias
        output = {f"{name}.{names.output}": self.hidden_size}
        x = graph.linear("attention output", attended, output, bias=bias, residual=x)
        x = graph.normalize(x, self.norm(f"{name}.{names.attention_norm}"))
        up, width = f"{name}.{names.up}", self.intermediate_size
        activation = ACTIVATIONS[self.hidden_act]
        if names.gate:
            gate = f"{name}.{names.gate}"
            hidden = graph.gated_linear("gate and up", x, gate, up, width, activation=activation)
        else:
            hidden = graph.linear("up", x, {up: width}, bias=bias, activation=activation)
        down = {f"{name}.{names.down}": self.hidden_size}
        x = graph.linear("down", hidden, down, bias=bias, residual=x)
        return graph.normalize(x, self.norm(f"{name}.{names.output_norm}"))

    def norm(self, name: str) -> Norm:
        return Norm(name, self.layer_norm_eps, centred=True)

    # The files.

    @classmethod
    def usual_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """config.json with this class's keys, where some files have others."""
        return config

    @classmethod
    def from_gguf(cls, gguf: GgufCheckpoint) -> Self:
        keys = {field.name: field.encode_name for field in msgspec.structs.fields(cls)}
        fields = {keys[name]: value for name, value in cls.gguf_fields(gguf).items()}
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{gguf.path} is damaged: {error}") from None

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        """Values for this class's fields, from a file's metadata."""
        return encoder_files.common_fields(gguf)

    def gguf_modules(self) -> dict[str, str]:
        """The modules, by what a GGUF file calls them. `{}` stands for a layer's number."""
        names = self.names
        pooler, _, classifier = self.sequence_head
        qkv = ("attn_qkv",) if len(names.qkv) == 1 else ("attn_q", "attn_k", "attn_v")
        in_layers: dict[str, str | None] = {
            **dict(zip(qkv, names.qkv, strict=True)),
            "attn_output": names.output,
            "attn_output_norm": names.attention_norm,
            "ffn_gate": names.gate,
            "ffn_up": names.up,
            "ffn_down": names.down,
            "layer_output_norm": names.output_norm,
        }
        return encoder_files.in_layers(names.stack, in_layers) | {
            "token_embd": "embeddings.word_embeddings",
            "position_embd": "embeddings.position_embeddings",
            "token_types": "embeddings.token_type_embeddings",
            "token_embd_norm": names.embedding_norm,
            "cls": pooler.format(root=""),
            "cls.output": classifier,
        }

    def open_tensors(self, checkpoint: Checkpoint) -> Tensors:
        """The weights, under transformers' names whatever the kind of file."""
        if isinstance(checkpoint, GgufCheckpoint):
            named = encoder_files.renamed_tensors(checkpoint, self.gguf_modules())
        else:
            named = readers.open_tensors(checkpoint).stored
        return Tensors(checkpoint.source, self.arrange_tensors(named))

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Splits or reshapes tensors, where the files' are not those that the trace names."""
        return tensors
