"""One file for each architecture, found by the checkpoint's `model_type`."""

from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.idefics3 import Idefics3
from inferry.backends.native.architectures.llama import Llama
from inferry.backends.native.architectures.mistral import Mistral
from inferry.backends.native.architectures.qwen2 import Qwen2
from inferry.backends.native.architectures.qwen3 import Qwen3
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import UnsupportedModelError

ARCHITECTURES: dict[str, type[Decoder | Idefics3]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "idefics3": Idefics3,
}


def read(checkpoint: Checkpoint) -> Decoder | Idefics3:
    """The architecture that config.json describes. It needs no other file."""
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"{checkpoint.source} has the architecture {model_type!r}; "
            f"the supported ones are {', '.join(ARCHITECTURES)}"
        )
    model = checkpoint.read_json("config.json", ARCHITECTURES[model_type])
    if feature := model.unsupported_feature():
        raise UnsupportedModelError(f"{checkpoint.source} uses {feature}, which is not supported")
    return model
