"""One file for each architecture, found by the checkpoint's `model_type`."""

from collections.abc import Mapping
from typing import TypeVar

from inferry.backends.native.architectures.bert import Bert
from inferry.backends.native.architectures.bitnet import BitNet
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.distilbert import DistilBert
from inferry.backends.native.architectures.encoder import Encoder
from inferry.backends.native.architectures.idefics3 import Idefics3
from inferry.backends.native.architectures.llama import Llama
from inferry.backends.native.architectures.mistral import Mistral
from inferry.backends.native.architectures.qwen2 import Qwen2
from inferry.backends.native.architectures.qwen3 import Qwen3
from inferry.backends.native.architectures.roberta import Roberta
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.readers import unsupported_quantization
from inferry.core.errors import UnsupportedModelError

A = TypeVar("A", bound=Decoder | Idefics3 | Encoder)

DECODERS: dict[str, type[Decoder | Idefics3]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "bitnet": BitNet,
    "idefics3": Idefics3,
}
ENCODERS: dict[str, type[Encoder]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}


def read(checkpoint: Checkpoint, among: Mapping[str, type[A]]) -> A:
    """The architecture that config.json describes. It needs no other file."""
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in among:
        raise UnsupportedModelError(
            f"{checkpoint.source} has the architecture {model_type!r}, "
            f"and the native backend runs {', '.join(among)}"
        )
    model = checkpoint.read_json("config.json", among[model_type])
    if feature := unsupported_quantization(checkpoint) or model.unsupported_feature():
        raise UnsupportedModelError(
            f"{checkpoint.source} uses {feature}, which the native backend lacks"
        )
    return model
