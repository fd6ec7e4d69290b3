"""nomic-bert: BERT with rotary positions, SwiGLU and no biases."""

from typing import Any

import msgspec

from inferry.backends.native.architectures.encoder import Encoder, LayerNames
from inferry.backends.native.architectures.fields import Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.rope import Base, Rope
from inferry.backends.native.graph import Activation, Graph, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint

# The configurations that Nomic's own code reads have GPT-2's keys.
OLD_KEYS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
}
# Those of their keys that change the result, each with the only value that we run.
FIXED_KEYS = {
    "activation_function": "swiglu",
    "causal": False,
    "prenorm": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "qkv_proj_bias": False,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "moe_every_n_layers": 0,
}


class NomicBert(Encoder, frozen=True, kw_only=True):
    max_position_embeddings: Size = 2048
    hidden_act: str = "silu"
    head_dim: Size | None = None
    rotary_emb_base: Base = 1000.0
    rope_parameters: Rope | None = None
    other_setting: str | None = None  # No file has this. It names a fixed key with another value.

    model_types = ("nomic_bert",)
    root = "nomic_bert"
    names = LayerNames(
        stack="encoder.layers",
        qkv=("attn.Wqkv",),
        output="attn.out_proj",
        attention_norm="norm1",
        gate="mlp.fc12",
        up="mlp.fc11",
        down="mlp.fc2",
        output_norm="norm2",
        embedding_norm="emb_ln",
    )
    has_bias = False
    has_position_table = False
    sequence_head = ("{root}pooler.dense", Activation.TANH, "classifier")

    @classmethod
    def usual_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        renamed = {new: config[old] for old, new in OLD_KEYS.items() if config.get(old)}
        for key, value in FIXED_KEYS.items():
            if config.get(key) not in (value, None):
                renamed["other_setting"] = f"{key} = {config[key]!s:.50}"
        return config | renamed

    @property
    def rope(self) -> Rope:
        rope = self.rope_parameters or Rope()
        return msgspec.structs.replace(rope, rope_theta=rope.rope_theta or self.rotary_emb_base)

    def unsupported_feature(self) -> str | None:
        # Dynamic scaling changes nothing within the trained length, which is all that we run.
        if self.rope.kind not in ("default", "dynamic"):
            return f"{self.rope.kind} rope scaling"
        if self.head_dim not in (None, self.heads.size):
            return f"heads of size {self.head_dim} over a width of {self.hidden_size}"
        feature = self.other_setting or super().unsupported_feature()
        return feature or self.rope.unsupported_feature(self.heads.size)

    def attend(self, graph: Graph, qkv: Value) -> Value:
        rotary = graph.rotary_table(*self.rope.table(self.heads.size, self.max_length))
        return graph.attention(qkv, self.heads, rotary=rotary, causal=False)

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        return super().gguf_fields(gguf) | gguf.settings({"rotary_emb_base": "rope.freq_base"})
