from tests.support.families.base import Family


class Lfm2(Family):
    wide_fields = {"block_multiple_of": 256, "block_auto_adjust_ff_dim": False}

    def gguf_tensors(self, key, values, config):
        return super().gguf_tensors(key, values.squeeze(), config)

    def write_layers(self, writer, config):
        attending = [kind != "conv" for kind in config.layer_types]
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_key_length(config.head_dim)
        writer.add_head_count_kv([config.num_key_value_heads * each for each in attending])
        writer.add_shortconv_l_cache(config.conv_L_cache)
        writer.add_layer_norm_rms_eps(config.norm_eps)


class Lfm2Moe(Lfm2):
    gguf_architecture = "lfm2moe"
    wide_fields = {"moe_intermediate_size": 256, "routed_scaling_factor": 1.0}

    def gguf_name(self, key):
        return super().gguf_name(key.replace("expert_bias", "expert_bias.bias"))

    def write_layers(self, writer, config):
        super().write_layers(writer, config)
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_leading_dense_block_count(config.num_dense_layers)


LAYERS = {
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "layer_types": ["conv", "conv", "full_attention", "conv"],
}
TWINS = {
    "lfm2": Lfm2("lfm2", block_multiple_of=32, **LAYERS),
    "lfm2_moe": Lfm2Moe(
        "lfm2_moe",
        num_dense_layers=1,
        num_experts=5,
        num_experts_per_tok=2,
        moe_intermediate_size=40,
        routed_scaling_factor=1.5,
        **LAYERS,
    ),
}
