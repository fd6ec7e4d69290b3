"""The pre-norm decoder that Llama and most later families share."""

from inferry.backends.native.architectures.decoder_config import Layer
from inferry.backends.native.architectures.decoder_files import DecoderFiles
from inferry.backends.native.architectures.fields import (
    ACTIVATIONS,
)
from inferry.backends.native.graph import Graph, Norm, Value


class Decoder(DecoderFiles, frozen=True, kw_only=True):
    """A model's configuration, which can trace the model into a graph.

    The fields are those of config.json. A family is a subclass that overrides what it does
    differently: names, defaults, what its layers are like, or a step of the trace. Every key that
    changes the result must be either followed, or named by `unsupported_feature`.
    """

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
