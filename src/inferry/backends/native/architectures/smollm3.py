"""SmolLM3: Llama in which every fourth layer has no rotary embedding."""

from inferry.backends.native.architectures.decoder_config import Layer
from inferry.backends.native.architectures.fields import Length, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.llama import Llama
from inferry.backends.native.architectures.rope import Base
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint


class SmolLm3(Llama, frozen=True, kw_only=True):
    model_types = ("smollm3",)
    gguf_architecture = "smollm3"

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Length = 32768
    tie_word_embeddings: bool = True
    rope_theta: Base = 2000000.0
    no_rope_layers: list[int] | None = None  # Despite its name, 1 is for a layer that rotates.
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have an entry for each layer")

    def uses_rope(self, layer: Layer) -> bool:
        if self.no_rope_layers is not None:
            return bool(self.no_rope_layers[layer.number])
        return (layer.number + 1) % self.no_rope_layer_interval != 0

    def unsupported_feature(self) -> str | None:
        return "use_sliding_window" if self.use_sliding_window else super().unsupported_feature()

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        fields = super().gguf_fields(gguf)
        rotates = gguf.setting("attention.rope_pattern")
        if isinstance(rotates, list):
            fields["no_rope_layers"] = [1 if each else 0 for each in rotates]
        return fields
