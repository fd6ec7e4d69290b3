"""Idefics3 (SmolVLM, granite-docling): a SigLIP tower, a connector and a Llama decoder."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import msgspec

from inferry.backends.native.architectures.fields import Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.llama import Llama
from inferry.backends.native.architectures.vision import (
    Ids,
    Places,
    SmallSize,
    TowerNames,
    TowerTrace,
    VisionTransformer,
)
from inferry.backends.native.graph import Graph, Value
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor
from inferry.media.pixels import Preparation
from inferry.media.tiling import Tiling

TOWER = "model.vision_model"
CONNECTOR = "model.connector.modality_projection.proj"


class Siglip(VisionTransformer, frozen=True, kw_only=True):
    """The tower, which takes square tiles of one size, and the connector."""

    wrapper_types = ("idefics3",)
    gguf_projector = "idefics3"
    gguf_decoders = ("llama",)
    prefixes = (TOWER, CONNECTOR, "vision_model.", "connector.")
    preparation_type = Tiling
    names = TowerNames(
        patches=f"{TOWER}.embeddings.patch_embedding",
        positions=f"{TOWER}.embeddings.position_embedding",
        final_norm=f"{TOWER}.post_layernorm",
        layer=TOWER + ".encoder.layers.{}",
        attention_norm="layer_norm1",
        attention="self_attn",
        attention_output="self_attn.out_proj",
        mlp_norm="layer_norm2",
        up="mlp.fc1",
        down="mlp.fc2",
    )

    image_size: Size = 224

    def unsupported_feature(self) -> str | None:
        if self.image_size % (self.patch_size * self.square_side):
            return "a tower whose patches do not divide evenly"
        return super().unsupported_feature()

    def fits(self, preparation: Preparation) -> bool:
        assert isinstance(preparation, Tiling)
        return preparation.side == self.image_size

    def places(self, rows: Ids, columns: Ids, grid: tuple[int, int]) -> Places:
        return Places([rows * grid[1] + columns])

    def embed_places(self, trace: TowerTrace) -> Value:
        count = (self.image_size // self.patch_size) ** 2
        return trace.graph.embed(
            self.names.positions, count, self.hidden_size, ids=0, role="keep_precision"
        )

    def project(self, graph: Graph, joined: Value, token_width: int) -> Value:
        """The connector's pixel shuffle is what has joined the rows."""
        return graph.linear("connector", joined, {CONNECTOR: token_width}, role="keep_precision")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        square_side = msgspec.convert(config.get("scale_factor", 2), SmallSize)
        return msgspec.structs.replace(super().from_config(config), square_side=square_side)

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        keys = {"image_size": "vision.image_size", "square_side": "vision.projector.scale_factor"}
        return super().gguf_fields(gguf) | gguf.settings(keys)

    def gguf_preparation(self, gguf: GgufCheckpoint) -> Fields:
        """Early files do not say how large a picture may be. Published models have four tiles."""
        longest = gguf.setting("vision.preproc_image_size") or 4 * self.image_size
        return super().gguf_preparation(gguf) | {
            "size": {"longest_edge": longest},
            "max_image_size": {"longest_edge": self.image_size},
        }

    def gguf_modules(self) -> dict[str, str]:
        return super().gguf_modules() | {"mm.model.fc": CONNECTOR}

    def gguf_tensors(self, gguf: GgufCheckpoint) -> dict[str, Tensor]:
        """Early files have the names of the MLP's two layers the wrong way round."""
        down = gguf.tensors.get("v.blk.0.ffn_down.weight")
        if down is None or down.shape[0] == self.hidden_size:
            return gguf.tensors
        swapped = {}
        for name, tensor in gguf.tensors.items():
            wrong, right = ("ffn_up", "ffn_down") if "ffn_up" in name else ("ffn_down", "ffn_up")
            swapped[name.replace(wrong, right)] = tensor
        return swapped

    def usual_spelling(self, name: str) -> str:
        return "model." + name.removeprefix("model.")


class Idefics3(msgspec.Struct, frozen=True, kw_only=True):
    """The whole model's configuration. The decoder and the tower are traced into two graphs."""

    model_types: ClassVar[tuple[str, ...]] = ("idefics3",)

    model_type: str
    text_config: Llama
    vision_config: Siglip
    scale_factor: SmallSize = 2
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
        if self.text_config.model_type != "llama":
            return f"a {self.text_config.model_type} decoder"
        tower = msgspec.structs.replace(self.vision_config, square_side=self.scale_factor)
        return tower.unsupported_feature() or self.decoder.unsupported_feature()
