"""Granite MoE: Granite with experts in place of its MLP."""

from typing import ClassVar

from inferry.backends.native.architectures import mixture
from inferry.backends.native.architectures.decoder_config import Layer
from inferry.backends.native.architectures.fields import ACTIVATIONS
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.granite import Granite
from inferry.backends.native.architectures.mixture import ExpertCount
from inferry.backends.native.graph import Graph, Router, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor

BLOCK = "block_sparse_moe"
ROUTER = f"{BLOCK}.router"


class GraniteMoe(Granite, frozen=True, kw_only=True):
    model_types = ("granitemoe",)
    gguf_architecture = "granitemoe"
    # Published files have the router's matrix one module deeper.
    other_spellings: ClassVar[dict[str, str]] = {f"{ROUTER}.layer.": f"{ROUTER}."}

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        mixture.check_choice(self.num_local_experts, self.num_experts_per_tok)

    def finish_layer(self, graph: Graph, layer: Layer, mixed: Value, x: Value) -> Value:
        attended = self.project(graph, layer, mixed, residual=None)
        x = graph.add(x, graph.scale(attended, self.residual_multiplier))
        norm = self.layer_norm(layer, self.names.mlp_norm)
        router = Router(self.num_experts_per_tok, scale=self.residual_multiplier)
        routing = mixture.route(
            graph, x, f"{layer.name}.{ROUTER}", self.num_local_experts, router, norm=norm
        )
        return graph.experts(
            x,
            routing,
            f"{layer.name}.{BLOCK}.experts",
            self.intermediate_size,
            activation=ACTIVATIONS[self.hidden_act],
            norm=norm,
            residual=x,
        )

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        keys = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
        return super().gguf_fields(gguf) | gguf.settings(keys)

    def gguf_modules(self) -> dict[str, str]:
        return super().gguf_modules() | mixture.gguf_modules(BLOCK, ROUTER)

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return mixture.stack_experts(tensors)
