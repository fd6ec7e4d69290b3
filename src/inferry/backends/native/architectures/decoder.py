"""The pre-norm decoder that Llama and its relatives share."""

from typing import Annotated

import msgspec

from inferry._native import Activation
from inferry.backends.native.architectures import rope
from inferry.backends.native.architectures.rope import Rope
from inferry.backends.native.graph import Graph, Norm, Value

Size = Annotated[int, msgspec.Meta(gt=0, le=2**23)]
Length = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
ACTIVATIONS = {"silu": Activation.SILU, "swish": Activation.SILU, "relu2": Activation.RELU_SQUARED}


class Decoder(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are those of config.json. A relative overrides the blocks in which it differs."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Length = 2048
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: rope.Base = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    partial_rotary_factor: float | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def max_context(self) -> int:
        """YaRN is often switched on without raising `max_position_embeddings` to match."""
        if self.rope.kind != "yarn":
            return self.max_position_embeddings
        trained = self.rope.original_max_position_embeddings or self.max_position_embeddings
        return max(self.max_position_embeddings, int(trained * (self.rope.factor or 1)))

    def unsupported_feature(self) -> str | None:
        if self.hidden_act not in ACTIVATIONS:
            return f"the activation {self.hidden_act}"
        uneven = self.rope.kind == "divisors" and 2 * len(self.rope.divisors) != self.head_size
        if self.rope.kind not in rope.KINDS or uneven:
            return f"{self.rope.kind} rope scaling"
        if (self.rope.partial_rotary_factor or self.partial_rotary_factor or 1) != 1:
            return "partial rotary embeddings"
        if self.num_attention_heads % self.kv_heads or self.head_size % 2 or not self.head_size:
            return (
                f"{self.num_attention_heads} heads of size {self.head_size} "
                f"over {self.kv_heads} key-value heads"
            )
        return None

    def trace(self, graph: Graph, root: str = "model") -> Value:
        """The graph's input holds the embeddings that are not the vocabulary's."""
        embedding, head, supplied = f"{root}.embed_tokens", "lm_head", graph.input(self.hidden_size)
        # Either of a tied pair may be the one that is stored. If both are, they may differ.
        if self.tie_word_embeddings and f"{head}.weight" not in graph.tensors:
            head = embedding
        elif self.tie_word_embeddings and f"{embedding}.weight" not in graph.tensors:
            embedding = head
        x = graph.embed(embedding, self.vocab_size, self.hidden_size, supplied=supplied)
        theta = (self.rope_parameters and self.rope_parameters.rope_theta) or self.rope_theta
        theta = self.rope.rope_theta or theta
        rotary = graph.rotary_table(
            *self.rope.table(theta, self.head_size, self.max_position_embeddings)
        )
        for layer in range(self.num_hidden_layers):
            name = f"{root}.layers.{layer}"
            attended = self.attend(graph, name, self.window(layer), x, rotary)
            if layer == self.num_hidden_layers - 1:
                # The cache is complete: from here on, only rows with wanted logits matter.
                attended, x = graph.select_outputs(attended), graph.select_outputs(x)
            x = self.project(graph, name, attended, residual=x)
            x = self.feed_forward(graph, name, x)
        norm = self.norm(f"{root}.norm")
        return graph.linear("output head", x, {head: self.vocab_size}, norm=norm, role="vocabulary")

    def attend(self, graph: Graph, name: str, window: int | None, x: Value, rotary: Value) -> Value:
        qkv = graph.linear(
            "qkv",
            x,
            {
                f"{name}.self_attn.q_proj": self.num_attention_heads * self.head_size,
                f"{name}.self_attn.k_proj": self.kv_heads * self.head_size,
                f"{name}.self_attn.v_proj": self.kv_heads * self.head_size,
            },
            norm=self.norm(f"{name}.input_layernorm"),
            bias=self.has_bias("qkv"),
        )
        return graph.attention(
            qkv,
            rotary,
            heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            window=window,
            query_norm=self.head_norm(f"{name}.self_attn.q_norm"),
            key_norm=self.head_norm(f"{name}.self_attn.k_norm"),
        )

    def project(self, graph: Graph, name: str, attended: Value, residual: Value) -> Value:
        output = {f"{name}.self_attn.o_proj": self.hidden_size}
        norm = self.inner_norm(f"{name}.self_attn.attn_sub_norm")
        return graph.linear(
            "attention output",
            attended,
            output,
            norm=norm,
            bias=self.has_bias("output"),
            residual=residual,
        )

    def feed_forward(self, graph: Graph, name: str, x: Value) -> Value:
        bias = self.has_bias("mlp")
        hidden = graph.linear(
            "gate and up",
            x,
            {f"{name}.mlp.{part}_proj": self.intermediate_size for part in ("gate", "up")},
            norm=self.norm(f"{name}.post_attention_layernorm"),
            bias=bias,
            activation=ACTIVATIONS[self.hidden_act],
            gated=True,
        )
        down = {f"{name}.mlp.down_proj": self.hidden_size}
        norm = self.inner_norm(f"{name}.mlp.ffn_sub_norm")
        return graph.linear("down", hidden, down, norm=norm, bias=bias, residual=x)

    def norm(self, name: str) -> Norm:
        return Norm(name, self.rms_norm_eps)

    def has_bias(self, block: str) -> bool:
        """Whether the `qkv`, `output` or `mlp` projections add a bias."""
        return False

    def head_norm(self, name: str) -> Norm | None:
        """The norm on each query or key head, if there is one."""
        return None

    def inner_norm(self, name: str) -> Norm | None:
        """The norm before the attention's output and the down projection, if there is one."""
        return None

    def window(self, layer: int) -> int | None:
        """How many positions a token sees in this layer, if not all."""
        return None
