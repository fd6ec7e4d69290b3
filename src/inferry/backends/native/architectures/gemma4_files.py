"""What GGUF and MLX files call Gemma 4's settings and tensors."""

from typing import Any

from inferry.backends.native.architectures import gguf_conventions
from inferry.backends.native.architectures.decoder_config import FULL_ATTENTION
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import CheckpointError

INPUT_TABLE = "model.embed_tokens_per_layer"
INPUT_PROJECTION = "model.per_layer_model_projection"
INPUT_NORM = "model.per_layer_projection_norm"
# Parts of the names that MLX and GGUF give, with transformers' for them.
OTHER_SPELLINGS = {
    "experts.switch_glu.": "experts.",
    "layer_scalar.weight": "layer_scalar",
    "router.proj.scale": "router.scale",
    "experts.down_proj.scale": "router.per_expert_scale",
}
GGUF_KEYS = {
    "global_head_dim": "attention.key_length",
    "head_dim": "attention.key_length_swa",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
GGUF_LAYER_MODULES = {
    "layer_output_scale": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_exps": "experts.gate_proj",
    "ffn_up_exps": "experts.up_proj",
    "ffn_gate_up_exps": "experts.gate_up_proj",
    "ffn_down_exps": "experts.down_proj",
}
GGUF_MODULES = gguf_conventions.in_layers(GGUF_LAYER_MODULES) | {
    "per_layer_token_embd": INPUT_TABLE,
    "per_layer_model_proj": INPUT_PROJECTION,
    "per_layer_proj_norm": INPUT_NORM,
}


def gguf_fields(gguf: GgufCheckpoint, gemma3_fields: Fields) -> Fields:
    """Gemma 4's fields, given those that it reads as Gemma 3 does."""
    fields = gemma3_fields | gguf.settings(GGUF_KEYS)
    gguf.require_setting("rope.dimension_count_swa", fields["head_dim"])
    fields["hidden_size_per_layer_input"] = gguf.setting("embedding_length_per_layer_input")
    fields["vocab_size_per_layer_input"] = fields["vocab_size"]
    fields["enable_moe_block"] = "blk.0.ffn_gate_inp.weight" in gguf.tensors
    if not fields["enable_moe_block"]:
        fields |= {"num_experts": None, "top_k_experts": None, "moe_intermediate_size": None}

    # These two may have a value for each layer. The tensors' shapes are checked against them.
    widths = _by_layer(gguf, "feed_forward_length")
    fields["intermediate_size"] = widths[0]
    fields["use_double_wide_mlp"] = widths[-1] != widths[0]
    key_values = _by_layer(gguf, "attention.head_count_kv")
    fields["num_key_value_heads"] = key_values[0]
    global_heads = {
        "head_dim": fields["global_head_dim"],
        "num_key_value_heads": key_values[-1],
    }
    types = fields.get("layer_types") or []
    global_layers = [number for number, kind in enumerate(types) if kind == FULL_ATTENTION]
    if not global_layers:
        raise CheckpointError(f"{gguf.path} is damaged: it lists no global layer")
    fields["per_layer_config"] = {str(number): global_heads for number in global_layers}
    block = f"blk.{global_layers[0]}"
    fields["attention_k_eq_v"] = (
        f"{block}.attn_k.weight" in gguf.tensors and f"{block}.attn_v.weight" not in gguf.tensors
    )
    return fields


def _by_layer(gguf: GgufCheckpoint, key: str) -> list[Any]:
    value = gguf.setting(key)
    return value if isinstance(value, list) and value else [value]
