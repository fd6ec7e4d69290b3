from tests.support.families.base import Family


class Qwen3Moe(Family):
    gguf_architecture = "qwen3moe"
    wide_fields = {"moe_intermediate_size": 256, "mlp_only_layers": [], "norm_topk_prob": True}

    def write_layers(self, writer, config):
        super().write_layers(writer, config)
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


TWINS = {
    "qwen3_moe": Qwen3Moe(
        "qwen3_moe",
        num_hidden_layers=3,
        mlp_only_layers=[1],
        num_experts=7,
        num_experts_per_tok=2,
        moe_intermediate_size=40,
    )
}
