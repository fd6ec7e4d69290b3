import numpy as np
import torch

from tests.support import twins
from tests.support.families.base import Family

SLIDING, FULL = "sliding_attention", "full_attention"
GGUF_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
}


class Gemma4(Family):
    gguf_architecture = "gemma4"
    wide_fields = {"global_head_dim": 128, "moe_intermediate_size": 256}

    def __init__(self, wide_fields=(), **fields):
        rope = {
            SLIDING: {"rope_type": "default", "rope_theta": 5e3},
            FULL: {"rope_type": "proportional", "rope_theta": 1e5, "partial_rotary_factor": 0.25},
        }
        shared = {
            "num_hidden_layers": len(fields["layer_types"]),
            "sliding_window": 70,
            "head_dim": 64,
            "global_head_dim": 96,
            "vocab_size_per_layer_input": 604,
            "final_logit_softcapping": 5.0,
            "rope_parameters": rope,
        }
        super().__init__("gemma4_text", **shared | fields)
        self.wide_fields = self.wide_fields | dict(wide_fields)

    def adjust(self, model):
        for name, weight in model.state_dict().items():
            if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
                weight *= 0.6 + 0.6 * torch.rand_like(weight)
            elif name.endswith("q_norm.weight"):
                weight *= 0.125  # Scores are not scaled, so trained gains are about this small.

    def prepare_for_peer(self, folder):
        twins.make_tokenizer("sentencepiece").save_pretrained(folder)

    def gguf_tensors(self, key, values, config):
        if name := GGUF_NAMES.get(key.split(".", 3)[-1]):
            return {f"blk.{key.split('.')[2]}.{name}": values}
        return super().gguf_tensors(key, values, config)

    def stays_float(self, name, values):
        return "per_layer_model_proj" in name or super().stays_float(name, values)

    def write_settings(self, writer, model):
        config, layers = model.config, model.model.layers
        shapes = [config.per_layer_config[number] for number in range(len(layers))]
        writer.add_block_count(len(layers))
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length([layer.mlp.intermediate_size for layer in layers])
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv([shape.num_key_value_heads for shape in shapes])
        writer.add_key_length(shapes[-1].head_dim)
        writer.add_key_length_swa(shapes[0].head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern([kind == SLIDING for kind in config.layer_types])
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
        writer.add_rope_freq_base(config.rope_parameters[FULL]["rope_theta"])
        writer.add_rope_freq_base_swa(config.rope_parameters[SLIDING]["rope_theta"])
        turns = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
        writer.add_tensor("rope_freqs.weight", np.where(turns, 1, 1e30).astype(np.float32))
        if config.enable_moe_block:
            writer.add_expert_count(config.num_experts)
            writer.add_expert_used_count(config.top_k_experts)
            writer.add_expert_feed_forward_length(config.moe_intermediate_size)


TWINS = {
    "gemma4": Gemma4(  # Like E2B.
        wide_fields={"hidden_size_per_layer_input": 256},
        layer_types=[SLIDING, SLIDING, FULL, SLIDING, FULL],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=24,
    ),
    "gemma4_moe": Gemma4(  # Like the 26B. The 31B is this without its experts.
        layer_types=[SLIDING, FULL],
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=40,
    ),
}
