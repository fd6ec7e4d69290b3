"""The vision tower of Qwen3-VL and Qwen3.5, which takes a picture whole, at any size."""

import math
from collections.abc import Mapping
from typing import Any, Self

import msgspec
import numpy as np

from inferry.backends.native.architectures.fields import LayerCount, Size
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.rope import Rope
from inferry.backends.native.architectures.vision import (
    COLOURS,
    Ids,
    Places,
    SmallSize,
    TowerNames,
    TowerTrace,
    VisionTransformer,
)
from inferry.backends.native.graph import Activation, Graph, Value
from inferry.backends.native.panels import F32, Floats
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError
from inferry.media.pixels import Preparation
from inferry.media.resizing import Resizing

ROOT = "model.visual."
MERGER = f"{ROOT}merger"
DEEPSTACK_MERGER = ROOT + "deepstack_merger_list.{}"
ROW, COLUMN, FIRST_CORNER = range(3)  # The lists of ids. Each of four corners has one.
# An `mmproj` file seldom says how large a picture may be. These are llama.cpp's bounds.
GGUF_FEWEST_TOKENS, GGUF_MOST_TOKENS = 8, 4096


class QwenTower(VisionTransformer, frozen=True, kw_only=True):
    """A patch knows its place from a table that is stretched over the picture, and by rotation."""

    wrapper_types = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
    gguf_projector = "qwen3vl_merger"
    gguf_decoders = ("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe")
    prefixes = (ROOT, "visual.", "vision_tower.")  # The last is MLX's.
    preparation_type = Resizing
    places_by_grid = True
    names = TowerNames(
        patches=f"{ROOT}patch_embed.proj",
        positions=f"{ROOT}pos_embed",
        final_norm=f"{MERGER}.norm",
        layer=ROOT + "blocks.{}",
        attention_norm="norm1",
        attention="attn",
        attention_output="attn.proj",
        mlp_norm="norm2",
        up="mlp.linear_fc1",
        down="mlp.linear_fc2",
    )

    intermediate_size: Size = 4304
    num_hidden_layers: LayerCount = msgspec.field(name="depth", default=27)
    num_attention_heads: Size = msgspec.field(name="num_heads", default=16)
    num_channels: Size = msgspec.field(name="in_channels", default=COLOURS)
    patch_size: SmallSize = 16
    square_side: SmallSize = msgspec.field(name="spatial_merge_size", default=2)
    temporal_patch_size: SmallSize = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    rope_parameters: Rope | None = None

    @property
    def deepstack_count(self) -> int:
        return len(self.deepstack_visual_indexes)

    def unsupported_feature(self) -> str | None:
        layers = self.deepstack_visual_indexes
        if list(layers) != [each for each in range(self.num_hidden_layers) if each in layers]:
            return f"deepstack features from the layers {layers!s:.50}"
        if self.rope_parameters and self.rope_parameters.kind not in ("axial", "default"):
            return f"a tower with {self.rope_parameters.kind} rope scaling"
        if self.heads.size % 4:
            return f"a tower with heads of size {self.heads.size}"
        return super().unsupported_feature()

    def fits(self, preparation: Preparation) -> bool:
        assert isinstance(preparation, Resizing)
        sides = (preparation.patch_size, preparation.merge_size)
        return sides == (self.patch_size, self.square_side)

    def places(self, rows: Ids, columns: Ids, grid: tuple[int, int]) -> Places:
        """A patch blends the four entries of the table that lie around it."""
        side = math.isqrt(self.num_position_embeddings)
        corners = []
        shares = []
        for table_rows, row_shares in _neighbours(rows, grid[0], side):
            for table_columns, column_shares in _neighbours(columns, grid[1], side):
                corners.append(table_rows * side + table_columns)
                shares.append(row_shares * column_shares)
        return Places([rows, columns, *corners], np.stack(shares, axis=1))

    # The trace.

    def embed_places(self, trace: TowerTrace) -> Value:
        graph = trace.graph
        total = None
        for corner in range(4):
            entries = graph.embed(
                self.names.positions,
                self.num_position_embeddings,
                self.hidden_size,
                ids=FIRST_CORNER + corner,
                role="keep_precision",
            )
            share = graph.scale_rows(entries, graph.slice(trace.shares, corner, 1))
            total = graph.add(total, share) if total else share
        assert total
        return total

    def trace_rotary_table(self, trace: TowerTrace) -> Value:
        """Half of a head's pairs turn with the row, and the others with the column."""
        theta = self.rope_parameters and self.rope_parameters.rope_theta
        frequencies, _ = Rope(rope_theta=theta or 10000.0).table(self.heads.size // 2, 1)
        axes = [ROW] * len(frequencies) + [COLUMN] * len(frequencies)
        trace.end_pass("rotary", trace.graph.rotary_table(np.tile(frequencies, 2), 1.0, axes))
        return trace.rotary

    def trace_deepstack(self, trace: TowerTrace, layer: int, token_width: int) -> None:
        if layer not in self.deepstack_visual_indexes:
            return
        index = self.deepstack_visual_indexes.index(layer)
        merger = DEEPSTACK_MERGER.format(index)
        # Unlike the last merger, it normalizes a square as a whole.
        joined = trace.graph.join_rows(trace.states, self.square_side**2)
        normed = trace.graph.normalize(joined, self.norm(f"{merger}.norm"))
        trace.end_pass("embedding", _merge(trace.graph, merger, normed, token_width), 1 + index)

    def project(self, graph: Graph, joined: Value, token_width: int) -> Value:
        return _merge(graph, MERGER, joined, token_width)

    # The files.

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        tower = super().from_config(config)
        if config["model_type"].startswith("qwen3_5"):  # It has no deepstack, whatever it lists.
            return msgspec.structs.replace(tower, deepstack_visual_indexes=())
        return tower

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        fields = super().gguf_fields(gguf)
        fields |= gguf.settings({"square_side": "vision.spatial_merge_size"})
        fields["layer_norm_eps"] = 1e-6  # The converter writes the decoder's.
        if table := gguf.tensors.get("v.position_embd.weight"):
            fields["num_position_embeddings"] = table.shape[0]
        marks = gguf.setting("vision.is_deepstack_layers")
        marks = marks if isinstance(marks, list) else []
        fields["deepstack_visual_indexes"] = [layer for layer, mark in enumerate(marks) if mark]
        return fields

    def gguf_preparation(self, gguf: GgufCheckpoint) -> Fields:
        token_area = (self.patch_size * self.square_side) ** 2
        usual = {
            "patch_size": self.patch_size,
            "merge_size": self.square_side,
            "min_pixels": GGUF_FEWEST_TOKENS * token_area,
            "max_pixels": GGUF_MOST_TOKENS * token_area,
        }
        bounds = {"min_pixels": "vision.image_min_pixels", "max_pixels": "vision.image_max_pixels"}
        return super().gguf_preparation(gguf) | usual | gguf.settings(bounds)

    def gguf_modules(self) -> dict[str, str]:
        modules = super().gguf_modules()
        modules |= {"mm.0": f"{MERGER}.linear_fc1", "mm.2": f"{MERGER}.linear_fc2"}
        in_mergers = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        for index, layer in enumerate(self.deepstack_visual_indexes):
            merger = DEEPSTACK_MERGER.format(index)
            for stored, module in in_mergers.items():
                modules[f"v.deepstack.{layer}.{stored}"] = f"{merger}.{module}"
        return modules

    def gguf_tensors(self, gguf: GgufCheckpoint) -> dict[str, Tensor]:
        """The file has a patch kernel for each frame."""
        tensors = gguf.tensors.copy()
        first = tensors.get("v.patch_embd.weight")
        second = tensors.pop("v.patch_embd.weight.1", None)
        if not (first and second and first.shape == second.shape and _are_floats(first, second)):
            raise CheckpointError(f"{gguf.path} is damaged: it lacks two like patch kernels")

        def read(start: int, stop: int) -> Floats:
            return _floats(first, start, stop) + _floats(second, start, stop)

        tensors["v.patch_embd.weight"] = first._replace(format=F32, read=read)
        return tensors

    def usual_spelling(self, name: str) -> str:
        prefix = next(each for each in self.prefixes if name.startswith(each))
        return ROOT + name.removeprefix(prefix)

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A still picture fills every frame of a patch, so the frames' kernels can be summed."""
        name = f"{self.names.patches}.weight"
        kernel = tensors.get(name)
        frames, side = self.temporal_patch_size, self.patch_size
        is_usual = kernel and kernel.shape[1:] == (COLOURS, frames, side, side)
        is_from_mlx = kernel and kernel.shape[1:] == (frames, side, side, COLOURS)
        if kernel and _are_floats(kernel) and (is_usual or is_from_mlx):

            def read(start: int, stop: int) -> Floats:
                rows = _floats(kernel, start, stop).reshape(-1, *kernel.shape[1:])
                summed: Floats = (rows if is_usual else np.moveaxis(rows, -1, 1)).sum(axis=2)
                return summed

            shape = (kernel.shape[0], COLOURS, side, side)
            tensors[name] = kernel._replace(shape=shape, format=F32, read=read)
        return super().arrange_tensors(tensors)


def _merge(graph: Graph, merger: str, joined: Value, token_width: int) -> Value:
    """Its GELU is the exact one, although the layers' is not."""
    first = {f"{merger}.linear_fc1": joined.width}
    hidden = graph.linear(
        "merger", joined, first, bias=True, activation=Activation.GELU, role="keep_precision"
    )
    second = {f"{merger}.linear_fc2": token_width}
    return graph.linear("merger", hidden, second, bias=True, role="keep_precision")


def _neighbours(places: Ids, count: int, side: int) -> list[tuple[Ids, Floats]]:
    """The table's entries before and after each of these places, with their shares.

    The first and the last of `count` places lie on the table's ends.
    """
    exact = places * ((side - 1) / max(1, count - 1))
    before = np.minimum(exact.astype(np.int64), side - 1)
    beyond = (exact - before).astype(np.float32)
    return [(before, 1 - beyond), (np.minimum(before + 1, side - 1), beyond)]


def _are_floats(*tensors: Tensor) -> bool:
    return all(each.format and each.format.coding == "floats" for each in tensors)


def _floats(tensor: Tensor, start: int, stop: int) -> Floats:
    return np.asarray(tensor.read(start, stop), np.float32)
