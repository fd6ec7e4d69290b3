"""The text models of Qwen3-VL: Qwen3 and Qwen3-MoE, with sectioned positions and deepstack."""

from inferry.backends.native.architectures.fields import Length
from inferry.backends.native.architectures.qwen3 import Qwen3
from inferry.backends.native.architectures.qwen3_moe import Qwen3Moe
from inferry.backends.native.architectures.rope import Base
from inferry.checkpoints.tensors import Tensor

SECTIONS = (24, 20, 20)


class Qwen3Vl(Qwen3, frozen=True, kw_only=True):
    model_types = ("qwen3_vl_text",)
    gguf_architecture = "qwen3vl"
    usual_sections = SECTIONS

    max_position_embeddings: Length = 128000
    rope_theta: Base = 500000.0


class Qwen3VlMoe(Qwen3Moe, frozen=True, kw_only=True):
    model_types = ("qwen3_vl_moe_text",)
    gguf_architecture = "qwen3vlmoe"
    usual_sections = SECTIONS

    max_position_embeddings: Length = 128000
    rope_theta: Base = 500000.0

    @property
    def normalizes_scores(self) -> bool:
        return True

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Its safetensors have each expert's matrices transposed. Only their shapes tell."""
        usual_shapes = {
            "experts.gate_up_proj": (2 * self.moe_intermediate_size, self.hidden_size),
            "experts.down_proj": (self.hidden_size, self.moe_intermediate_size),
        }
        for name, tensor in tensors.items():
            for ending, shape in usual_shapes.items():
                if name.endswith(ending) and tensor.shape[1:] != shape:
                    tensors[name] = tensor.transposed_experts()
        return super().arrange_tensors(tensors)
