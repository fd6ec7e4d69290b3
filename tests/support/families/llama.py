"""Llama's relatives."""

from tests.support.families.base import Family


class Llama(Family):
    pairs_rows = True


class Granite(Llama):
    def write_layers(self, writer, config):
        super().write_layers(writer, config)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


class GraniteMoe(Granite):
    def gguf_name(self, key):
        return super().gguf_name(key.replace("router.weight", "router.layer.weight"))

    def write_layers(self, writer, config):
        super().write_layers(writer, config)
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)


MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.05,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
TWINS = {
    "granite": Granite("granite", **MULTIPLIERS),
    "granitemoe": GraniteMoe(
        "granitemoe", num_local_experts=6, num_experts_per_tok=3, **MULTIPLIERS
    ),
    "smollm3": Llama("smollm3", num_hidden_layers=5, pad_token_id=None),
}
