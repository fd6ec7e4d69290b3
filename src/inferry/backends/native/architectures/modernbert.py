"""ModernBERT: norms first, rotary positions, GeGLU, and a window in two layers of three."""

from typing import Literal

import msgspec

from inferry.backends.native.architectures import encoder_files
from inferry.backends.native.architectures.decoder_config import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    window_types,
)
from inferry.backends.native.architectures.encoder import Encoder, EncoderTrace
from inferry.backends.native.architectures.fields import ACTIVATIONS, Epsilon, Length, Size
from inferry.backends.native.architectures.fused import split_module
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.rope import USUAL_KINDS, Base, Rope
from inferry.backends.native.graph import Activation, Graph, Norm, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.encoders import POOLINGS
from inferry.checkpoints.kinds import Head
from inferry.checkpoints.tensors import Tensor

HEAD_ACTIVATIONS = ACTIVATIONS | {"tanh": Activation.TANH}
GGUF_KEYS = {
    "hidden_act": "hidden_activation",
    "local_attention": "attention.sliding_window",
    "global_attn_every_n_layers": "attention.sliding_window_pattern",
    "global_rope_theta": "rope.freq_base",
    "local_rope_theta": "rope.freq_base_swa",
    "classifier_activation": "classifier.activation",
}


class ModernBert(Encoder, frozen=True, kw_only=True):
    max_position_embeddings: Size = 8192
    hidden_act: str = msgspec.field(name="hidden_activation", default="gelu")
    layer_norm_eps: Epsilon = msgspec.field(name="norm_eps", default=1e-5)
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Length = 128  # A token sees half as many on each side.
    global_attn_every_n_layers: Size = 3
    layer_types: list[str] | None = None
    global_rope_theta: Base = 160000.0
    local_rope_theta: Base | None = 10000.0  # None for the same as the other layers'.
    rope_parameters: Rope | None = None
    rope_scaling: Rope | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: str = "gelu"

    model_types = ("modernbert",)
    has_position_table = False

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each layer")

    @property
    def token_types(self) -> int:
        return 0

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == SLIDING_ATTENTION
        return layer % self.global_attn_every_n_layers != 0

    def rope(self, slides: bool) -> Rope:
        by_type = self.rope_parameters or Rope()
        own = (by_type.sliding_attention if slides else by_type.full_attention) or Rope()
        usual_base = (self.local_rope_theta if slides else None) or self.global_rope_theta
        rope = self.rope_scaling or own
        return msgspec.structs.replace(rope, rope_theta=own.rope_theta or usual_base)

    def norm(self, name: str) -> Norm:
        return Norm(name, self.layer_norm_eps, centred=True, has_bias=self.norm_bias)

    def unsupported_feature(self) -> str | None:
        if self.classifier_activation not in HEAD_ACTIVATIONS:
            return f"the activation {self.classifier_activation}"
        if others := set(self.layer_types or ()) - {FULL_ATTENTION, SLIDING_ATTENTION}:
            return f"layers of the type {min(others)}"
        for rope in (self.rope(slides=False), self.rope(slides=True)):
            if rope.kind not in USUAL_KINDS:
                return f"{rope.kind} rope scaling"
            if feature := rope.unsupported_feature(self.heads.size):
                return feature
        return super().unsupported_feature()

    def trace(self, graph: Graph, head: Head | None, labels: int) -> EncoderTrace:
        width = self.hidden_size
        reads_first_token = head == "sequence" and self.classifier_pooling == "cls"
        table = "model.embeddings.tok_embeddings"
        x = graph.embed(table, self.vocab_size, width, role="keep_precision")
        x = graph.normalize(x, self.norm("model.embeddings.norm"))
        for layer in range(self.num_hidden_layers):
            attended = self.mix_tokens(graph, layer, x)
            if reads_first_token and layer == self.num_hidden_layers - 1:
                attended = graph.select_outputs(attended)
                x = graph.select_outputs(x)
            x = self.finish_layer(graph, f"model.layers.{layer}", attended, x)
        vectors = graph.normalize(x, self.norm("model.final_norm"))
        if head is None:
            return EncoderTrace(vectors)
        if head != "sequence" or reads_first_token:
            return EncoderTrace(self.classify(graph, vectors, labels))
        graph.output(vectors)
        graph.pause()
        means = graph.input(width)
        return EncoderTrace(self.classify(graph, means, labels), vectors, means)

    def mix_tokens(self, graph: Graph, layer: int, x: Value) -> Value:
        name, slides = f"model.layers.{layer}", self.slides(layer)
        # The embedding's norm has just been applied to the first layer's input.
        norm = self.norm(f"{name}.attn_norm") if layer > 0 else None
        projection = {f"{name}.attn.Wqkv": 3 * self.hidden_size}
        rotary = graph.rotary_table(*self.rope(slides).table(self.heads.size, self.max_length))
        qkv = graph.linear("qkv", x, projection, norm=norm, bias=self.attention_bias)
        window = self.local_attention // 2 + 1 if slides else None
        return graph.attention(qkv, self.heads, rotary=rotary, causal=False, window=window)

    def finish_layer(self, graph: Graph, name: str, attended: Value, x: Value) -> Value:
        output = {f"{name}.attn.Wo": self.hidden_size}
        x = graph.linear("attention output", attended, output, bias=self.attention_bias, residual=x)
        hidden = graph.gated_linear(
            "gate and up",
            x,
            f"{name}.mlp.gate",
            f"{name}.mlp.up",
            self.intermediate_size,
            activation=ACTIVATIONS[self.hidden_act],
            norm=self.norm(f"{name}.mlp_norm"),
            bias=self.mlp_bias,
        )
        down = {f"{name}.mlp.Wo": self.hidden_size}
        return graph.linear("down", hidden, down, bias=self.mlp_bias, residual=x)

    def classify(self, graph: Graph, x: Value, labels: int) -> Value:
        """The head, which is the same for a sequence, its tokens and a span."""
        x = graph.linear(
            "head",
            x,
            {"head.dense": self.hidden_size},
            bias=self.classifier_bias,
            activation=HEAD_ACTIVATIONS[self.classifier_activation],
            role="exact",
        )
        norm = self.norm("head.norm")
        return graph.linear("head", x, {"classifier": labels}, norm=norm, bias=True, role="exact")

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        fields = super().gguf_fields(gguf) | gguf.settings(GGUF_KEYS)
        if not fields.get("local_attention"):
            fields |= {"local_attention": 1, "global_attn_every_n_layers": 1}
        elif isinstance(fields.get("global_attn_every_n_layers"), list):
            fields["layer_types"] = window_types(fields.pop("global_attn_every_n_layers"))
        # As in llama.cpp, a file from before this key takes the mean.
        pooling = gguf.setting("classifier.pooling_type")
        return fields | {
            "classifier_pooling": POOLINGS.get(pooling) if type(pooling) is int else "mean",
            "classifier_bias": "cls.bias" in gguf.tensors,
            "norm_bias": "output_norm.bias" in gguf.tensors,
            "attention_bias": "blk.0.attn_qkv.bias" in gguf.tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in gguf.tensors,
        }

    def gguf_modules(self) -> dict[str, str]:
        in_layers = {
            "attn_norm": "attn_norm",
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.Wo",
            "ffn_norm": "mlp_norm",
            "ffn_up": "mlp.Wi",
            "ffn_down": "mlp.Wo",
        }
        return encoder_files.in_layers("model.layers", in_layers) | {
            "token_embd": "model.embeddings.tok_embeddings",
            "token_embd_norm": "model.embeddings.norm",
            "output_norm": "model.final_norm",
            "cls": "head.dense",
            "cls.norm": "head.norm",
            "cls.output": "classifier",
        }

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """`Wi` has the gate's rows, and then the up projection's."""
        root = "" if "final_norm.weight" in tensors else "model."
        for layer in range(self.num_hidden_layers):
            mlp = f"{root}layers.{layer}.mlp"
            halves = dict.fromkeys((f"{mlp}.gate", f"{mlp}.up"), self.intermediate_size)
            split_module(tensors, f"{mlp}.Wi", halves)
        return tensors
