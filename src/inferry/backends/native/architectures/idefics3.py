"""Idefics3 (SmolVLM, granite-docling): a SigLIP tower, a connector and a Llama decoder."""

from typing import ClassVar, Self

import msgspec

from inferry.backends.native.architectures.fields import Epsilon, Size
from inferry.backends.native.architectures.llama import Llama
from inferry.backends.native.graph import Activation, Graph, Heads, Norm, Value

TOWER = "model.vision_model"


class Siglip(msgspec.Struct, frozen=True, kw_only=True):
    """The vision tower's configuration."""

    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 16
    num_channels: Size = 3
    image_size: Size = 224
    patch_size: Size = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6

    @property
    def patches_a_side(self) -> int:
        return self.image_size // self.patch_size

    def trace(self, graph: Graph) -> Value:
        """The input has a patch's pixels in each row, and the tokens are the patches' positions."""
        width = self.hidden_size
        kernel = (self.num_channels, self.patch_size, self.patch_size)
        name = f"{TOWER}.embeddings"
        places = graph.embed(
            f"{name}.position_embedding", self.patches_a_side**2, width, role="keep_precision"
        )
        pixels = graph.input(self.num_channels * self.patch_size**2)
        patches = {f"{name}.patch_embedding": width}
        x = graph.linear(
            "patches",
            pixels,
            patches,
            bias=True,
            residual=places,
            role="keep_precision",
            kernel=kernel,
        )
        for layer in range(self.num_hidden_layers):
            graph.pause()
            x = self.layer(graph, f"{TOWER}.encoder.layers.{layer}", x)
        return x

    def layer(self, graph: Graph, name: str, x: Value) -> Value:
        width = self.hidden_size
        heads = self.num_attention_heads
        projections = {f"{name}.self_attn.{part}_proj": width for part in "qkv"}
        qkv = graph.linear("qkv", x, projections, norm=self.norm(f"{name}.layer_norm1"), bias=True)
        attended = graph.attention(qkv, Heads(heads, heads, width // heads), causal=False)
        output = {f"{name}.self_attn.out_proj": width}
        x = graph.linear("attention output", attended, output, bias=True, residual=x)
        hidden = graph.linear(
            "up",
            x,
            {f"{name}.mlp.fc1": self.intermediate_size},
            norm=self.norm(f"{name}.layer_norm2"),
            bias=True,
            activation=Activation.GELU_TANH,
        )
        return graph.linear("down", hidden, {f"{name}.mlp.fc2": width}, bias=True, residual=x)

    def norm(self, name: str) -> Norm:
        return Norm(name, self.layer_norm_eps, centred=True)


class Idefics3(msgspec.Struct, frozen=True, kw_only=True):
    """The whole model's configuration. The decoder and the tower are traced into two graphs."""

    model_types: ClassVar[tuple[str, ...]] = ("idefics3",)

    model_type: str
    text_config: Llama
    vision_config: Siglip
    scale_factor: Size = 2
    tie_word_embeddings: bool = False

    @property
    def decoder(self) -> Llama:
        return msgspec.structs.replace(
            self.text_config,
            tie_word_embeddings=self.tie_word_embeddings,
        )

    def for_context(self, context: int | None) -> Self:
        return self

    def unsupported_feature(self) -> str | None:
        tower = self.vision_config
        if self.text_config.model_type != "llama":
            return f"a {self.text_config.model_type} decoder"
        if tower.hidden_act != "gelu_pytorch_tanh" or tower.num_channels != 3:
            return f"a tower with {tower.hidden_act} on {tower.num_channels} channels"
        uneven = tower.hidden_size % tower.num_attention_heads
        if uneven or tower.image_size % (tower.patch_size * self.scale_factor):
            return "a tower whose heads or patches do not divide evenly"
        return self.decoder.unsupported_feature()

    def trace(self, graph: Graph) -> Value:
        return self.decoder.trace(graph, "model.text_model")

    def trace_tower(self, graph: Graph) -> Value:
        """Patches come square by square, so that the connector's pixel shuffle only joins rows."""
        x = self.vision_config.trace(graph)
        x = graph.normalize(
            x, self.vision_config.norm(f"{TOWER}.post_layernorm"), self.scale_factor**2
        )
        projection = {"model.connector.modality_projection.proj": self.text_config.hidden_size}
        return graph.linear("connector", x, projection, role="keep_precision")
