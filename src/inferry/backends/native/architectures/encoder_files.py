"""The keys and tensors that llama.cpp uses for every encoder. A family adds its own."""

from collections.abc import Mapping

from inferry.backends.native.architectures import gguf_conventions
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.encoders import CLASSIFIER, DENSE_LAYERS
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError, UnsupportedModelError

# The fields of `Encoder`, by the keys under the architecture's name.
FIELD_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "layer_norm_eps": "attention.layer_norm_epsilon",
}
TOKEN_TYPES = "token_types.weight"


def common_fields(gguf: GgufCheckpoint) -> Fields:
    """The fields of `Encoder` that a file gives under the usual keys."""
    gguf.require_setting("attention.causal", False)
    gguf.require_setting("rope.scaling.factor", 1)
    if "vocab_size" not in gguf.config:
        raise CheckpointError(f"{gguf.path} lacks the tensor token_embd.weight")
    if CLASSIFIER in gguf.tensors and "cls.weight" not in gguf.tensors:
        raise UnsupportedModelError(
            f"{gguf.path} lacks the pooler that its classifier was trained on, which llama.cpp's "
            "converter leaves out; use the model's safetensors"
        )
    types = body_tensors(gguf).get(TOKEN_TYPES)
    return gguf.settings(FIELD_KEYS) | {
        "model_type": gguf.config["model_type"],
        "vocab_size": gguf.config["vocab_size"],
        "type_vocab_size": types.shape[0] if types else 0,
    }


def in_layers(stack: str, modules: Mapping[str, str | None]) -> dict[str, str]:
    """Entries for `Encoder.gguf_modules`, from both names within a layer."""
    return {"blk.{}." + stored: f"{stack}.{{}}.{name}" for stored, name in modules.items() if name}


def body_tensors(gguf: GgufCheckpoint) -> dict[str, Tensor]:
    """All but the dense layers, which follow the pooling. A matrix of one row may lack an axis."""
    tensors = {}
    for name, tensor in gguf.tensors.items():
        if name in (TOKEN_TYPES, CLASSIFIER) and len(tensor.shape) == 1:
            tensors[name] = tensor.as_stack(1)
        elif name.rpartition(".")[0] not in DENSE_LAYERS:
            tensors[name] = tensor
    return tensors


def renamed_tensors(gguf: GgufCheckpoint, modules: Mapping[str, str]) -> dict[str, Tensor]:
    return gguf_conventions.rename_tensors(gguf, body_tensors(gguf), modules)
