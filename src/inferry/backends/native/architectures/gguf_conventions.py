"""The keys and tensor names that llama.cpp uses for every decoder. A family adds its own."""

import re
from collections.abc import Mapping
from typing import Any

from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError, UnsupportedModelError

Fields = dict[str, Any]

# The fields of `Decoder` and of `Rope`, by the keys under the architecture's name.
FIELD_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
# llama.cpp reads neither `yarn_attn_factor` nor `yarn_ext_factor` for our families. Its converter
# fills the first from either of two keys that mean different things, so nobody could follow it.
ROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "gain": "rope.scaling.attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "mrope_section": "rope.dimension_sections",
    "truncate": "rope.scaling.yarn_truncate",
}
ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's rope scaling, worked out for each frequency.
LONG_ROPE = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}


def common_fields(gguf: GgufCheckpoint) -> Fields:
    """The fields of `Decoder` that a file gives under the usual keys."""
    fields = {name: _same_in_all_layers(value) for name, value in gguf.settings(FIELD_KEYS).items()}
    head_size = _head_size(gguf, fields)
    embedding = gguf.tensors.get("token_embd.weight")
    if embedding is None:
        raise CheckpointError(f"{gguf.path} lacks the tensor token_embd.weight")
    return fields | {
        "vocab_size": embedding.shape[0],
        "head_dim": head_size,
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "rope_scaling": _rope_scaling(gguf, head_size),
    }


def has_qkv_bias(gguf: GgufCheckpoint) -> bool:
    return "blk.0.attn_q.bias" in gguf.tensors or "blk.0.attn_qkv.bias" in gguf.tensors


def in_layers(modules: Mapping[str, str | None]) -> dict[str, str]:
    """Entries for `Decoder.gguf_modules`, from both names within a layer."""
    return {
        "blk.{}." + stored: "model.layers.{}." + module
        for stored, module in modules.items()
        if module
    }


def rename_tensors(
    gguf: GgufCheckpoint, tensors: Mapping[str, Tensor], modules: Mapping[str, str]
) -> dict[str, Tensor]:
    """Gives tensors transformers' names. In `modules`, `{}` stands for a layer's number."""
    renamed = {}
    for name, tensor in tensors.items():
        if name == ROPE_DIVISORS or name in LONG_ROPE.values():
            continue
        module, _, parameter = name.rpartition(".")
        layer = ""
        if in_layer := re.fullmatch(r"blk\.(\d+)\.(.+)", module):
            layer = in_layer[1]
            module = "blk.{}." + in_layer[2]
        if module not in modules:
            raise UnsupportedModelError(
                f"{gguf.path} has the tensor {name!r}, which is not supported"
            )
        renamed[f"{modules[module].format(layer)}.{parameter}"] = tensor
    return renamed


def _same_in_all_layers(value: Any) -> Any:
    """A size may be listed for each layer even where they are all alike, as in Granite 4.0."""
    if isinstance(value, list) and value and all(each and each == value[0] for each in value):
        return value[0]
    return value


def _head_size(gguf: GgufCheckpoint, fields: Fields) -> int:
    size = gguf.setting("attention.key_length")
    width = fields.get("hidden_size")
    heads = fields.get("num_attention_heads")
    if size is None and type(width) is int and type(heads) is int and heads:
        size = width // heads
    if type(size) is not int or size <= 0 or size % 2:
        raise CheckpointError(f"{gguf.path} is damaged: it gives no valid size for a head")
    return size


def _read_factors(gguf: GgufCheckpoint, name: str, width: int) -> list[float]:
    """A tensor with a number for each rotary frequency. Empty if the file lacks it."""
    tensor = gguf.tensors.get(name)
    if tensor is None:
        return []
    is_float = tensor.format and tensor.format.coding != "codes"
    if tensor.shape != (width // 2,) or not is_float:
        raise CheckpointError(f"{gguf.path} is damaged: {name} has a wrong shape or type")
    factors: list[float] = tensor.read_vector().tolist()
    return factors


def _rope_scaling(gguf: GgufCheckpoint, head_size: int) -> Fields:
    """The fields of `Rope`. As in llama.cpp, divisors, scaling and the gain all apply together."""
    width = gguf.setting("rope.dimension_count") or head_size
    if type(width) is not int:
        raise CheckpointError(f"{gguf.path} is damaged: rope.dimension_count is no whole number")
    fields = gguf.settings({"factor": "rope.scale_linear"}) | gguf.settings(ROPE_KEYS)
    if fields.get("original_max_position_embeddings") == 0:  # That is, the whole context.
        del fields["original_max_position_embeddings"]
    kind = gguf.setting("rope.scaling.type") or "linear"
    if kind == "none" or not fields.get("factor"):
        kind = "default"
        fields.pop("factor", None)
    factors = {field: _read_factors(gguf, name, width) for field, name in LONG_ROPE.items()}
    if any(factors.values()):
        gguf.require_setting("rope.scaling.factor", 1)
        kind = "longrope"
        fields |= factors | {"attention_factor": 1.0}  # The converter has made it the gain.
    divisors = _read_factors(gguf, ROPE_DIVISORS, width)
    return fields | {"rope_type": kind, "dimension_count": width, "divisors": divisors}
