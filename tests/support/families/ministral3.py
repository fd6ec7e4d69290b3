from tests.support.families.llama import Llama


class Ministral3(Llama):
    gguf_architecture = "mistral3"
    wide_fields = {"head_dim": 64}

    def write_rope(self, writer, model, rope):
        super().write_rope(writer, model, rope)
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])


TWINS = {
    "ministral3": Ministral3(
        "ministral3",
        head_dim=24,
        pad_token_id=None,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e5,
            "factor": 8.0,
            "original_max_position_embeddings": 64,
            "beta_fast": 8.0,
            "beta_slow": 2.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.8,
            "llama_4_scaling_beta": 0.1,
        },
    )
}
