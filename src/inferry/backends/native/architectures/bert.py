"""BERT, and the models that keep its layout, such as MiniLM, E5 and BGE."""

from typing import ClassVar

from inferry.backends.native.architectures.encoder import Encoder, LayerNames
from inferry.backends.native.graph import Activation


class Bert(Encoder, frozen=True, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    root = "bert"
    names = LayerNames(
        stack="encoder.layer",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        output_norm="output.LayerNorm",
    )
    sequence_head = ("{root}pooler.dense", Activation.TANH, "classifier")
