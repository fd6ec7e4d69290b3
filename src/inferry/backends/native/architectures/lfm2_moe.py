"""LFM2-MoE: LFM2 with experts in all but its first layers, chosen by a sigmoid."""

from typing import Annotated, ClassVar

import msgspec

from inferry.backends.native.architectures import mixture
from inferry.backends.native.architectures.decoder_config import Layer
from inferry.backends.native.architectures.fields import ACTIVATIONS, Positive, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.lfm2 import Lfm2
from inferry.backends.native.architectures.mixture import ExpertCount
from inferry.backends.native.graph import Graph, Router, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor

BLOCK = "feed_forward"
GGUF_SIGMOID = 2  # As `expert_gating_func`.


class Lfm2Moe(Lfm2, frozen=True, kw_only=True):
    model_types = ("lfm2_moe",)
    gguf_architecture = "lfm2moe"
    other_spellings: ClassVar[dict[str, str]] = {
        "expert_bias.bias": "expert_bias",  # GGUF gives the router's bias a module of its own.
        # MLX renames the first layers' MLP, although not in a dense LFM2.
        f"{BLOCK}.gate_proj.": f"{BLOCK}.w1.",
        f"{BLOCK}.up_proj.": f"{BLOCK}.w3.",
        f"{BLOCK}.down_proj.": f"{BLOCK}.w2.",
    }

    intermediate_size: Size = 7168  # Of the first layers.
    num_dense_layers: Annotated[int, msgspec.Meta(ge=0)] = 2
    moe_intermediate_size: Size = 1792
    num_experts: ExpertCount = 32
    num_experts_per_tok: ExpertCount = 4
    norm_topk_prob: bool = True
    use_expert_bias: bool = True
    routed_scaling_factor: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        mixture.check_choice(self.num_experts, self.num_experts_per_tok)

    def mlp_width(self, layer: Layer) -> int:
        return self.intermediate_size

    def feed_forward(self, graph: Graph, layer: Layer, x: Value, residual: Value | None) -> Value:
        if layer.number < self.num_dense_layers:
            return super().feed_forward(graph, layer, x, residual)
        block = f"{layer.name}.{BLOCK}"
        norm = self.layer_norm(layer, self.names.mlp_norm)
        router = Router(
            self.num_experts_per_tok,
            sigmoid=True,
            normalizes=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            choice_bias=f"{block}.expert_bias" if self.use_expert_bias else None,
        )
        routing = mixture.route(graph, x, f"{block}.gate", self.num_experts, router, norm=norm)
        return graph.experts(
            x,
            routing,
            f"{block}.experts",
            self.moe_intermediate_size,
            activation=ACTIVATIONS[self.hidden_act],
            norm=norm,
            residual=residual,
        )

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        gguf.require_setting("expert_gating_func", GGUF_SIGMOID)
        fields = super().gguf_fields(gguf) | {"num_dense_layers": 0}
        fields["use_expert_bias"] = any(name.endswith("exp_probs_b.bias") for name in gguf.tensors)
        return fields | gguf.settings(
            {
                "num_dense_layers": "leading_dense_block_count",
                "moe_intermediate_size": "expert_feed_forward_length",
                "num_experts": "expert_count",
                "num_experts_per_tok": "expert_used_count",
                "routed_scaling_factor": "expert_weights_scale",
            }
        )

    def gguf_modules(self) -> dict[str, str]:
        modules = super().gguf_modules() | mixture.gguf_modules(BLOCK, f"{BLOCK}.gate")
        return modules | {"blk.{}.exp_probs_b": f"model.layers.{{}}.{BLOCK}.expert_bias"}

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return mixture.stack_experts(tensors)
