"""Granite: Llama with a constant factor on its embeddings, scores, branches and logits."""

from inferry.backends.native.architectures.decoder_config import Layer
from inferry.backends.native.architectures.fields import Positive
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.llama import Llama
from inferry.backends.native.graph import Graph, Norm, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint


class Granite(Llama, frozen=True, kw_only=True):
    model_types = ("granite",)
    gguf_architecture = "granite"

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def attention_scale(self, layer: Layer) -> float:
        return self.attention_multiplier

    def embed(self, graph: Graph, name: str) -> Value:
        return graph.scale(super().embed(graph, name), self.embedding_multiplier)

    def finish_layer(self, graph: Graph, layer: Layer, mixed: Value, x: Value) -> Value:
        attended = self.project(graph, layer, mixed, residual=None)
        x = graph.add(x, graph.scale(attended, self.residual_multiplier))
        transformed = self.feed_forward(graph, layer, x, residual=None)
        return graph.add(x, graph.scale(transformed, self.residual_multiplier))

    def output_head(self, graph: Graph, name: str, x: Value, norm: Norm) -> Value:
        return graph.scale(super().output_head(graph, name, x, norm), 1 / self.logits_scaling)

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        gguf.require_setting("rope.scaling.finetuned", True)  # False turns the rotation off.
        fields = super().gguf_fields(gguf)
        fields["attention_multiplier"] = fields["head_dim"] ** -0.5  # Where the file has none.
        return fields | gguf.settings(
            {
                "embedding_multiplier": "embedding_scale",
                "attention_multiplier": "attention.scale",
                "residual_multiplier": "residual_scale",
                "logits_scaling": "logit_scale",
            }
        )
