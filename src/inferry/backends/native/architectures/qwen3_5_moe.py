"""Qwen3.5-MoE: Qwen3.5 with experts, beside one more that every token goes through."""

from inferry.backends.native.architectures import mixture
from inferry.backends.native.architectures.decoder_config import Layer
from inferry.backends.native.architectures.fields import ACTIVATIONS, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.mixture import ExpertCount
from inferry.backends.native.architectures.qwen3_5 import Qwen35
from inferry.backends.native.graph import Activation, Graph, Router, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor

GGUF_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
SHARED_GATE = "mlp.shared_expert_gate"


class Qwen35Moe(Qwen35, frozen=True, kw_only=True):
    model_types = ("qwen3_5_moe_text",)
    gguf_architecture = "qwen35moe"
    # The shared expert is the layer's MLP.
    names = Qwen35.names._replace(
        gate="mlp.shared_expert.gate_proj",
        up="mlp.shared_expert.up_proj",
        down="mlp.shared_expert.down_proj",
    )

    intermediate_size: Size = 1  # No layer has an MLP of this width.
    num_key_value_heads: Size | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: ExpertCount = 256
    num_experts_per_tok: ExpertCount = 8
    norm_topk_prob: bool = True
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        mixture.check_choice(self.num_experts, self.num_experts_per_tok)

    def mlp_width(self, layer: Layer) -> int:
        return self.shared_expert_intermediate_size

    def unsupported_feature(self) -> str | None:
        if not self.norm_topk_prob:
            return "experts without norm_topk_prob"
        if self.mlp_only_layers:
            return "mlp_only_layers"
        return super().unsupported_feature()

    def feed_forward(self, graph: Graph, layer: Layer, x: Value, residual: Value | None) -> Value:
        norm = self.layer_norm(layer, self.names.mlp_norm)
        share = graph.linear(
            "shared expert's gate",
            x,
            {f"{layer.name}.{SHARED_GATE}": 1},
            norm=norm,
            activation=Activation.SIGMOID,
            role="keep_precision",
        )
        activation = ACTIVATIONS[self.hidden_act]
        gate, up, down = (
            f"{layer.name}.{module}" for module in (self.names.gate, self.names.up, self.names.down)
        )
        hidden = graph.gated_linear(
            "gate and up", x, gate, up, self.mlp_width(layer), activation=activation, norm=norm
        )
        # Scaling before the last product, which is linear, lets that one add the residual.
        hidden = graph.scale_rows(hidden, share)
        shared = graph.linear("down", hidden, {down: self.hidden_size}, residual=residual)

        router = Router(self.num_experts_per_tok)
        module = f"{layer.name}.mlp.gate"
        return graph.experts(
            x,
            mixture.route(graph, x, module, self.num_experts, router, norm=norm),
            f"{layer.name}.mlp.experts",
            self.moe_intermediate_size,
            activation=activation,
            norm=norm,
            residual=shared,
        )

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        fields = super().gguf_fields(gguf) | gguf.settings(GGUF_KEYS)
        fields.pop("intermediate_size", None)  # Some files give 0.
        return fields

    def gguf_modules(self) -> dict[str, str]:
        shared = {
            "ffn_gate_inp_shexp": SHARED_GATE,
            "ffn_gate_shexp": self.names.gate,
            "ffn_up_shexp": self.names.up,
            "ffn_down_shexp": self.names.down,
        }
        modules = super().gguf_modules() | mixture.gguf_modules("mlp", "mlp.gate")
        for stored, module in shared.items():
            modules["blk.{}." + stored] = "model.layers.{}." + module
        return modules

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        arranged = mixture.stack_experts(super().arrange_tensors(tensors))
        for name, tensor in arranged.items():
            # GGUF has this matrix of one row as a vector.
            if name.endswith(f"{SHARED_GATE}.weight") and len(tensor.shape) == 1:
                arranged[name] = tensor.as_stack(1)
        return arranged
