import torch

from tests.support.families.base import Family

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1.5e5,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "truncate": False,
}


class GptOss(Family):
    gguf_architecture = "gpt-oss"
    wide_fields = {"num_experts_per_tok": 5}  # All, so that no rounding changes a choice.
    # llama.cpp always rounds YaRN's range, although its converter records that it should not.
    peer_fields = {"head_dim": 64, "rope_parameters": YARN | {"truncate": True}}

    def adjust(self, model):
        for name, weight in model.state_dict().items():
            if name.endswith("sinks"):
                weight += 2 + torch.randn_like(weight)
            elif name.endswith("gate_up_proj_bias"):
                weight[:, :8] += 7 * torch.randn_like(weight[:, :8]).sign()  # To reach the clamps.

    def gguf_tensors(self, key, values, config):
        if ".experts." not in key:
            return super().gguf_tensors(key.replace("sinks", "sinks.weight"), values, config)
        block = "blk." + key.split(".")[2]
        parameter = "bias" if key.endswith("_bias") else "weight"
        if parameter == "weight":
            values = values.swapaxes(1, 2)
        if "down_proj" in key:
            return {f"{block}.ffn_down_exps.{parameter}": values}
        return {
            f"{block}.ffn_gate_exps.{parameter}": values[:, ::2],
            f"{block}.ffn_up_exps.{parameter}": values[:, 1::2],
        }

    def stays_float(self, name, values):
        return name.endswith(".bias") or super().stays_float(name, values)

    def write_layers(self, writer, config):
        super().write_layers(writer, config)
        writer.add_sliding_window(config.sliding_window)
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.intermediate_size)


TWINS = {
    "gpt_oss": GptOss(
        "gpt_oss",
        head_dim=24,
        sliding_window=70,
        num_local_experts=5,
        num_experts_per_tok=2,
        rope_parameters=YARN,
    )
}
