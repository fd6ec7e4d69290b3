"""A twin of any of transformers' text models, made by shrinking its default configuration."""

import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support import twins

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MOST_WEIGHTS = 60_000_000
# Each value replaces the default of the fields that it is listed with.
SMALL = [
    (64, "hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size embedding_dim"),
    (64, "word_embed_proj_dim lru_width attention_hidden_size out_hidden_size projection_dim"),
    (96, "intermediate_size ffn_dim ffn_hidden_size n_inner d_inner dff dim_ff decoder_ffn_dim"),
    (64, "text_hidden_size codebook_dim"),
    (96, "encoder_ffn_dim intermediate_size_mlp dense_intermediate_size feed_forward_size"),
    (32, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"),
    (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size"),
    (6, "num_hidden_layers n_layer n_layers num_layers num_blocks"),
    (6, "encoder_layers decoder_layers"),
    (1, "n_shared_experts depth n_group topk_group n_groups mamba_n_groups"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (4, "encoder_attention_heads linear_num_value_heads linear_num_heads"),
    (32, "index_n_heads"),  # With few, many keys would tie for a sparse attention's last place.
    (2, "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk o_groups"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (16, "head_dim dim_head d_head v_head_dim qk_nope_head_dim index_head_dim linear_head_dim"),
    (16, "linear_key_head_dim linear_value_head_dim kv_lora_rank q_lora_rank o_lora_rank"),
    (8, "qk_rope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank"),
    (8, "sliding_window attention_window_size window_size index_topk"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size"),
    (16, "mamba_d_head mamba_head_dim mamba_chunk_size chunk_size"),
    (8, "sliding_window_size"),
    (128, "mamba_d_ssm"),
    (512, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    (0.1, "initializer_range init_std"),
    (0, "bos_token_id decoder_start_token_id"),
    (1, "pad_token_id"),
    (twins.END, "eos_token_id"),
    (True, "is_decoder"),
    (False, "is_encoder_decoder"),
]
VALUES = {name: value for value, names in SMALL for name in names.split()}
VOCABULARIES = ["vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input"]
TOWER = {"num_hidden_layers": 1, "num_layers": 1}
ALTERNATING = ["sliding_attention", "full_attention"] * 3
GEMMA4 = {
    "layer_types": ALTERNATING,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
SECTIONED = {"rope_parameters": SECTIONS}
NO_WINDOW = {"sliding_window": 512}  # For a model whose cache would have one, but not its mask.
ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 3, "attention_hidden_size": 128}
# What the rules above get wrong, or leave untried, by model type.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "cosmos3_edge_text": SECTIONED,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96},
    },
    "dory": {"n_input_layers": 2, "n_output_layers": 2},
    "gemma3n_text": {"layer_types": ALTERNATING, "num_kv_shared_layers": 2},
    "gemma4_text": GEMMA4,
    "glm4v_moe_text": {"rope_parameters": SECTIONS | {"mrope_section": [2, 1, 1]}},
    "glm4v_text": SECTIONED,
    "glm5_next_text": {"index_kpool": 4, "qk_rope_head_dim": 0},
    "glm_ocr_text": SECTIONED,
    "gpt_neo": {"attention_types": [[["global", "local"], 3]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 3},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "moshi": NO_WINDOW,
    "paddleocr_vl_text": SECTIONED,
    "qwen2_5_omni_text": SECTIONED,
    "qwen2_5_omni_thinker": {"vision_start_token_id": 4},
    "qwen2_5_vl_text": SECTIONED,
    "qwen2_vl_text": SECTIONED,
    "qwen3_omni_moe_text": NO_WINDOW,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 4},
    "qwen3_vl_moe_text": NO_WINDOW,
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 6},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunken_fields(config, vocab_size, is_tower=False):
    """The arguments for a small configuration of the same class."""
    defaults = config.to_dict()
    values = VALUES | dict.fromkeys(VOCABULARIES, vocab_size)
    if is_tower:
        values |= TOWER
    fields = {}
    for name in {field.name for field in dataclasses.fields(config)} | set(defaults):
        if isinstance(defaults.get(name), dict) and name in config.sub_configs:
            part = getattr(config, name)
            part_is_tower = is_tower or "vision" in name or "audio" in name
            fields[name] = _shrunken_fields(part, vocab_size, part_is_tower)
            fields[name]["model_type"] = part.model_type
        elif name in values and not isinstance(defaults.get(name), list | tuple):
            fields[name] = values[name]
    if "kv_lora_rank" in fields:  # Latent attention has a key for each head.
        fields["num_key_value_heads"] = fields.get("num_attention_heads", 4)
        fields.pop("head_dim", None)
    return fields | SPECIAL.get(config.model_type, {})


def auto_class(model_type):
    if model_type in MULTIMODAL:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save(folder, model_type, **more):
    """A multimodal twin has its towers, but no processor."""
    tokenizer = twins.make_tokenizer()
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_shrunken_fields(kind(), len(tokenizer)) | more)
    with torch.device("meta"):
        weights = auto_class(model_type).from_config(config).num_parameters()
    assert weights < MOST_WEIGHTS, f"the twin would have {weights} weights"
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(config)
    twins.disturb(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder, model_type):
    return auto_class(model_type).from_pretrained(folder, dtype=torch.float32).eval()
