"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in even layers."""

from typing import ClassVar

from inferry.backends.native.architectures import gguf_conventions, mixture
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.decoder_config import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Layer,
    ModuleNames,
    window_types,
)
from inferry.backends.native.architectures.fields import Epsilon, Length, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.mixture import ExpertCount
from inferry.backends.native.architectures.rope import Base, Rope
from inferry.backends.native.graph import Activation, Graph, Router, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor

# The kernels have these two built in.
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0


class GptOss(Decoder, frozen=True, kw_only=True):
    model_types = ("gpt_oss",)
    gguf_architecture = "gpt-oss"
    names = ModuleNames(sinks="self_attn.sinks")
    other_spellings: ClassVar[dict[str, str]] = {".sinks.weight": ".sinks"}  # GGUF's.
    usual_rope = Rope(
        rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False
    )

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Length = 131072
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Base = 150000.0
    attention_bias: bool = True
    sliding_window: Length | None = 128
    num_local_experts: ExpertCount = 128
    num_experts: ExpertCount | None = None  # Its other spelling.
    num_experts_per_tok: ExpertCount = 4
    swiglu_alpha: float = SWIGLU_ALPHA
    swiglu_limit: float = SWIGLU_LIMIT

    def __post_init__(self) -> None:
        super().__post_init__()
        mixture.check_choice(self.experts, self.num_experts_per_tok)

    @property
    def experts(self) -> int:
        return self.num_experts or self.num_local_experts

    def usual_layer_type(self, number: int) -> str:
        return FULL_ATTENTION if number % 2 else SLIDING_ATTENTION

    def window(self, layer: Layer) -> int | None:
        return self.sliding_window if layer.type == SLIDING_ATTENTION else None

    def has_bias(self, block: str) -> bool:
        return self.attention_bias

    def unsupported_feature(self) -> str | None:
        if self.swiglu_alpha != SWIGLU_ALPHA:
            return f"a swiglu_alpha of {self.swiglu_alpha}"
        if self.swiglu_limit != SWIGLU_LIMIT:
            return f"a swiglu_limit of {self.swiglu_limit}"
        return super().unsupported_feature()

    def feed_forward(self, graph: Graph, layer: Layer, x: Value, residual: Value | None) -> Value:
        norm = self.layer_norm(layer, self.names.mlp_norm)
        router = Router(self.num_experts_per_tok)
        routing = mixture.route(
            graph, x, f"{layer.name}.mlp.router", self.experts, router, norm=norm, bias=True
        )
        return graph.experts(
            x,
            routing,
            f"{layer.name}.mlp.experts",
            self.intermediate_size,
            activation=Activation.CAPPED_SWISH,
            up_activation=Activation.CLAMPED_PLUS_ONE,
            norm=norm,
            bias=True,
            residual=residual,
        )

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        keys = {
            "num_local_experts": "expert_count",
            "num_experts_per_tok": "expert_used_count",
            "intermediate_size": "expert_feed_forward_length",
            "sliding_window": "attention.sliding_window",
        }
        fields = super().gguf_fields(gguf) | gguf.settings(keys)
        gguf.require_setting("rope.freq_base_swa", fields.get("rope_theta"))
        fields["attention_bias"] = gguf_conventions.has_qkv_bias(gguf)
        fields["rope_scaling"].setdefault("truncate", False)  # The first files do not record it.
        slides = gguf.setting("attention.sliding_window_pattern")
        if isinstance(slides, list):
            fields["layer_types"] = window_types(slides)
        else:
            gguf.require_setting("attention.sliding_window_pattern", 2)
        return fields

    def gguf_modules(self) -> dict[str, str]:
        own = {"post_attention_norm": self.names.mlp_norm, "attn_sinks": self.names.sinks}
        experts = mixture.gguf_modules("mlp", "mlp.router")
        return super().gguf_modules() | experts | gguf_conventions.in_layers(own)

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """GGUF and MLX files have their experts as the trace names them. Safetensors do not."""
        arranged: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            block, _, last = name.rpartition(".")
            if block.endswith(".experts"):
                arranged |= _arrange_experts(block, last, tensor)
            else:
                arranged[name] = tensor
        return arranged


def _arrange_experts(block: str, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Float matrices are stored transposed, and the rows of gate and up alternate."""
    parameter = "bias" if name.endswith("_bias") else "weight"
    module = name.removesuffix("_bias")
    is_float = tensor.format and tensor.format.coding != "codes"
    if parameter == "weight" and is_float:
        tensor = tensor.transposed_experts()
    if module != "gate_up_proj" or len(tensor.shape) < 2:
        return {f"{block}.{module}.{parameter}": tensor}
    rows = tensor.shape[1]
    return {
        f"{block}.gate_proj.{parameter}": tensor.rows_of_each(0, rows, step=2),
        f"{block}.up_proj.{parameter}": tensor.rows_of_each(1, rows, step=2),
    }
