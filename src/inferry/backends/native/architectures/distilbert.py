"""DistilBERT: BERT under other names, with no token types."""

import msgspec

from inferry.backends.native.architectures.encoder import Encoder, LayerNames
from inferry.backends.native.architectures.fields import Size
from inferry.backends.native.graph import Activation


class DistilBert(Encoder, frozen=True, kw_only=True):
    hidden_size: Size = msgspec.field(name="dim")
    intermediate_size: Size = msgspec.field(name="hidden_dim")
    num_hidden_layers: Size = msgspec.field(name="n_layers")
    num_attention_heads: Size = msgspec.field(name="n_heads")
    hidden_act: str = msgspec.field(name="activation", default="gelu")

    model_types = ("distilbert",)
    root = "distilbert"
    names = LayerNames(
        stack="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        output_norm="output_layer_norm",
    )
    sequence_head = ("pre_classifier", Activation.RELU, "classifier")

    @property
    def token_types(self) -> int:
        return 0
