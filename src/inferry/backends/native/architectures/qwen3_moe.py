"""Qwen3-MoE: Qwen3 with experts in place of its MLP."""

from inferry.backends.native.architectures import mixture
from inferry.backends.native.architectures.decoder_config import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Layer,
)
from inferry.backends.native.architectures.fields import ACTIVATIONS, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.mixture import ExpertCount
from inferry.backends.native.architectures.qwen3 import Qwen3
from inferry.backends.native.graph import Graph, Router, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor


class Qwen3Moe(Qwen3, frozen=True, kw_only=True):
    model_types = ("qwen3_moe",)
    gguf_architecture = "qwen3moe"

    intermediate_size: Size = 6144  # Of the layers that have no experts.
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    moe_intermediate_size: Size = 768
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None  # Its newer spelling.
    num_experts_per_tok: ExpertCount = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1  # The last layer of so many has experts.
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        mixture.check_choice(self.experts, self.num_experts_per_tok)

    @property
    def experts(self) -> int:
        return self.num_local_experts or self.num_experts

    @property
    def normalizes_scores(self) -> bool:
        return self.norm_topk_prob

    def usual_layer_type(self, number: int) -> str:
        """Unlike Qwen3's, a window is for every layer."""
        slides = self.use_sliding_window and self.sliding_window
        return SLIDING_ATTENTION if slides else FULL_ATTENTION

    def has_experts(self, layer: Layer) -> bool:
        is_sparse = (layer.number + 1) % self.decoder_sparse_step == 0
        return is_sparse and layer.number not in (self.mlp_only_layers or [])

    def feed_forward(self, graph: Graph, layer: Layer, x: Value, residual: Value | None) -> Value:
        if not self.has_experts(layer):
            return super().feed_forward(graph, layer, x, residual)
        norm = self.layer_norm(layer, self.names.mlp_norm)
        router = Router(self.num_experts_per_tok, normalizes=self.normalizes_scores)
        routing = mixture.route(graph, x, f"{layer.name}.mlp.gate", self.experts, router, norm=norm)
        return graph.experts(
            x,
            routing,
            f"{layer.name}.mlp.experts",
            self.moe_intermediate_size,
            activation=ACTIVATIONS[self.hidden_act],
            norm=norm,
            residual=residual,
        )

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        keys = {
            "num_experts": "expert_count",
            "num_experts_per_tok": "expert_used_count",
            "moe_intermediate_size": "expert_feed_forward_length",
        }
        return super().gguf_fields(gguf) | gguf.settings(keys) | {"norm_topk_prob": True}

    def gguf_modules(self) -> dict[str, str]:
        return super().gguf_modules() | mixture.gguf_modules("mlp", "mlp.gate")

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return mixture.stack_experts(tensors)
