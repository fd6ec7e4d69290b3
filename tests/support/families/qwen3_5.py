import json

import numpy as np
import safetensors.numpy

from tests.support.families.base import Family

# The axis on which a module has its value heads, which are always the last part of that axis.
VALUE_AXES = {
    "in_proj_qkv": 0,
    "in_proj_z": 0,
    "conv1d": 0,
    "out_proj": 1,
    "in_proj_a": 0,
    "in_proj_b": 0,
    "A_log": 0,
    "dt_bias": 0,
}
ONE_FOR_EACH_HEAD = ("in_proj_a", "in_proj_b", "A_log", "dt_bias")


def in_gguf_head_order(values, module, config):
    """The key heads take turns, where transformers has each one's value heads together."""
    size = 1 if module in ONE_FOR_EACH_HEAD else config.linear_value_head_dim
    places = np.arange(values.shape[VALUE_AXES[module]])
    heads = places[-config.linear_num_value_heads * size :]
    heads[:] = heads.reshape(config.linear_num_key_heads, -1, size).swapaxes(0, 1).flatten()
    return values.take(places, VALUE_AXES[module])


class Qwen35(Family):
    gguf_architecture = "qwen35"
    # llama.cpp has one size for both kinds of head.
    wide_fields = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 64}
    peer_pre_tokenizer = "qwen35"

    def adjust(self, model):
        """At first most heads forget within a token, which would hide a wrong state."""
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-7, -1)

    def prepare_for_peer(self, folder):
        """Adds a draft head, which the converter expects and transformers does not save."""
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        for name, values in list(tensors.items()):
            if ".layers.1." in name:
                tensors["mtp.layers.0." + name.partition(".layers.1.")[2]] = values
        (gain,) = (values for name, values in tensors.items() if name.endswith("model.norm.weight"))
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{norm}.weight"] = gain
        tensors["mtp.fc.weight"] = np.ones((len(gain), 2 * len(gain)), np.float32)
        safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        # Or transformers' class for Qwen's tokenizer would add a token for these.
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings |= {"unk_token": "<s>", "pad_token": "<s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    def gguf_name(self, key):
        return super().gguf_name(key.replace("dt_bias", "dt_proj.bias"))

    def gguf_tensors(self, key, values, config):
        module = key.removesuffix(".weight").rpartition(".")[2]
        if module in VALUE_AXES:
            values = in_gguf_head_order(values, module, config)
        if module == "A_log":
            with np.errstate(over="ignore"):
                values = -np.exp(values)
        elif module in ("conv1d", "shared_expert_gate"):
            values = values.squeeze()
        elif key.endswith("norm.weight") and "linear_attn" not in key:
            values = values + 1
        return super().gguf_tensors(key, values, config)

    def write_layers(self, writer, config):
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(config.head_dim // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        self.write_mlp(writer, config)

    def write_mlp(self, writer, config):
        writer.add_feed_forward_length(config.intermediate_size)


class Qwen35Moe(Qwen35):
    gguf_architecture = "qwen35moe"
    wide_fields = Qwen35.wide_fields | {
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 512,
    }

    def write_mlp(self, writer, config):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


# With three value heads for each of two key heads, a wrong order of heads shows.
DELTA_NET = {
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
    "full_attention_interval": 2,
}
TWINS = {
    "qwen3_5": Qwen35("qwen3_5_text", num_hidden_layers=3, **DELTA_NET),
    "qwen3_5_moe": Qwen35Moe(
        "qwen3_5_moe_text",
        num_experts=7,
        num_experts_per_tok=2,
        moe_intermediate_size=40,
        shared_expert_intermediate_size=72,
        **DELTA_NET,
    ),
}
