"""Ministral 3: Mistral with YaRN, and with queries that grow at late positions."""

import math

from inferry.backends.native.architectures.decoder_config import Layer
from inferry.backends.native.architectures.fields import Epsilon, Length, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.mistral import Mistral
from inferry.backends.native.architectures.rope import Rope
from inferry.backends.native.graph import ScaleGrowth
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint

LONGEST_PERIOD = 2**31 - 1  # No position reaches it.


class Ministral3(Mistral, frozen=True, kw_only=True):
    model_types = ("ministral3",)
    gguf_architecture = "mistral3"  # Also of Mistral Small 3, whose queries do not grow.
    usual_rope = Rope(
        rope_type="yarn",
        rope_theta=1000000.0,
        factor=16.0,
        original_max_position_embeddings=16384,
        mscale=1.0,
        mscale_all_dim=1.0,
        llama_4_scaling_beta=0.1,
    )

    head_dim: Size | None = 128
    max_position_embeddings: Length = 262144
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Length | None = None

    def scale_growth(self, layer: Layer) -> ScaleGrowth | None:
        rope = self.rope(layer)
        if not rope.llama_4_scaling_beta:
            return None
        trained = rope.original_max_position_embeddings or self.max_position_embeddings
        return ScaleGrowth(rope.llama_4_scaling_beta, min(math.ceil(trained), LONGEST_PERIOD))

    @classmethod
    def reads_gguf(cls, gguf: GgufCheckpoint) -> bool:
        return gguf.architecture == cls.gguf_architecture

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        fields = super().gguf_fields(gguf)
        fields["sliding_window"] = fields["sliding_window"] or None
        keys = {
            "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "llama_4_scaling_beta": "attention.temperature_scale",
        }
        fields["rope_scaling"] |= {"mscale": 1.0} | gguf.settings(keys)
        return fields
