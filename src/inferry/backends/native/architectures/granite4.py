"""Granite 4.0's dense sizes. They share a `model_type` with the hybrids, which we do not run."""

from typing import ClassVar

from inferry.backends.native.architectures.decoder_config import FULL_ATTENTION, Layer
from inferry.backends.native.architectures.fields import Size
from inferry.backends.native.architectures.granite import Granite
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint


class Granite4(Granite, frozen=True, kw_only=True):
    model_types = ("granitemoehybrid",)
    known_layer_types = (FULL_ATTENTION, "attention")  # The second is the published spelling.
    other_spellings: ClassVar[dict[str, str]] = {
        ".shared_mlp.input_linear.": ".mlp.gate_up_proj.",
        ".shared_mlp.output_linear.": ".mlp.down_proj.",
    }

    shared_intermediate_size: Size = 1024
    num_local_experts: int | None = 8
    position_embedding_type: str | None = None

    def usual_layer_type(self, number: int) -> str:
        return "mamba"

    def uses_rope(self, layer: Layer) -> bool:
        return self.position_embedding_type == "rope"

    def mlp_width(self, layer: Layer) -> int:
        return self.shared_intermediate_size

    def unsupported_feature(self) -> str | None:
        if self.num_local_experts:
            return "experts beside a shared MLP"
        return super().unsupported_feature()

    @classmethod
    def reads_gguf(cls, gguf: GgufCheckpoint) -> bool:
        """In GGUF it is a Granite like the rest."""
        return False
