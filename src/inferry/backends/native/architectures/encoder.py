"""The post-norm encoder that BERT and its relatives share."""

from typing import ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.backends.native.architectures.fields import ACTIVATIONS, Size
from inferry.backends.native.graph import Activation, Graph, Heads, Norm, Value
from inferry.checkpoints.kinds import Head

POSITIONS, TYPES = 0, 1  # Indices into the `other_ids` that a plan is run with.


class LayerNames(NamedTuple):
    """What the checkpoint calls a layer's modules."""

    stack: str  # The list of the layers.
    qkv: tuple[str, str, str]
    output: str
    attention_norm: str
    up: str
    down: str
    output_norm: str


class Encoder(msgspec.Struct, frozen=True, kw_only=True):
    """A model's configuration, which can trace the model into a graph.

    The fields are those of config.json. A family is a subclass with its own names and heads.
    """

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    position_embedding_type: str = "absolute"
    is_decoder: bool = False

    model_types: ClassVar[tuple[str, ...]]
    root: ClassVar[str]  # The encoder's module in a model with a head.
    names: ClassVar[LayerNames]
    # The two layers that classify a sequence by its first token, and what stands between them.
    sequence_head: ClassVar[tuple[str, Activation, str]]

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def token_types(self) -> int:
        return self.type_vocab_size

    def positions(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.arange(len(tokens))

    def unsupported_feature(self) -> str | None:
        if self.hidden_act not in ACTIVATIONS:
            return f"the activation {self.hidden_act}"
        if self.position_embedding_type != "absolute":
            return f"{self.position_embedding_type} position embeddings"
        if self.hidden_size % self.num_attention_heads:
            return f"{self.num_attention_heads} heads over a width of {self.hidden_size}"
        return "causal attention" if self.is_decoder else None

    def trace(self, graph: Graph, head: Head | None, labels: int) -> Value:
        """Records the model's ops. Without a head, the result is each token's vector."""
        bare = "embeddings.word_embeddings.weight" in graph.tensors
        root = "" if bare else f"{self.root}."
        x = self.embed(graph, f"{root}embeddings")
        for layer in range(self.num_hidden_layers):
            name = f"{root}{self.names.stack}.{layer}"
            attended = self.attend(graph, name, x)
            if head == "sequence" and layer == self.num_hidden_layers - 1:
                # The head reads only each first token, so the others can stop here.
                attended = graph.select_outputs(attended)
                x = graph.select_outputs(x)
            x = self.finish_layer(graph, name, attended, x)
        if head is None:
            return x
        # A head is a thousandth of the work, and nothing after it averages its errors out.
        last = "qa_outputs" if head == "span" else "classifier"
        if head == "sequence":
            first, activation, last = self.sequence_head
            pooler = {first.format(root=root): self.hidden_size}
            x = graph.linear("head", x, pooler, bias=True, activation=activation, role="exact")
        return graph.linear("head", x, {last: labels}, bias=True, role="exact")

    def embed(self, graph: Graph, name: str) -> Value:
        width = self.hidden_size
        x = graph.embed(f"{name}.word_embeddings", self.vocab_size, width, role="keep_precision")
        tables = [("position", self.max_position_embeddings, POSITIONS)]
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
        return graph.normalize(x, self.norm(f"{name}.LayerNorm"))

    def attend(self, graph: Graph, name: str, x: Value) -> Value:
        width = self.hidden_size
        heads = self.num_attention_heads
        projections = {f"{name}.{part}": width for part in self.names.qkv}
        qkv = graph.linear("qkv", x, projections, bias=True)
        return graph.attention(qkv, Heads(heads, heads, width // heads), causal=False)

    def finish_layer(self, graph: Graph, name: str, attended: Value, x: Value) -> Value:
        names = self.names
        width = self.hidden_size
        output = {f"{name}.{names.output}": width}
        x = graph.linear("attention output", attended, output, bias=True, residual=x)
        x = graph.normalize(x, self.norm(f"{name}.{names.attention_norm}"))
        up = {f"{name}.{names.up}": self.intermediate_size}
        hidden = graph.linear("up", x, up, bias=True, activation=ACTIVATIONS[self.hidden_act])
        x = graph.linear("down", hidden, {f"{name}.{names.down}": width}, bias=True, residual=x)
        return graph.normalize(x, self.norm(f"{name}.{names.output_norm}"))

    def norm(self, name: str) -> Norm:
        return Norm(name, self.layer_norm_eps, centred=True)
