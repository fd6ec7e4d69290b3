"""The native vision tower: from a tile's pixels to the decoder's embeddings."""

from collections.abc import Generator
from itertools import pairwise

import numpy as np

from inferry import _native
from inferry.backends.native import panels
from inferry.backends.native.architectures.idefics3 import Idefics3
from inferry.backends.native.compiler import PackedWeights
from inferry.backends.native.graph import Graph
from inferry.backends.native.panels import Floats
from inferry.backends.native.precision import PRECISIONS
from inferry.checkpoints.tensors import Tensors


class NativeTower:
    """A vision tower with a plan of its own, which can pause between layers."""

    def __init__(self, model: Idefics3, tensors: Tensors, quant: str) -> None:
        # A tower is bound by arithmetic and not by memory, so 4 bits would only cost accuracy.
        self.graph = Graph(tensors, PRECISIONS["q8" if quant == "q4" else quant])
        self._width = model.trace_tower(self.graph).width
        self.tile_side = model.vision_config.image_size
        self._patch_side = model.vision_config.patch_size  # In pixels.
        self._square_side = model.scale_factor  # In patches. A square of patches makes one token.
        self._grid_side = model.vision_config.patches_a_side // model.scale_factor  # In squares.
        self.tokens_per_tile = self._grid_side**2
        # The patches run square by square, so that those of one token are neighbours.
        positions = np.arange(model.vision_config.patches_a_side**2)
        by_square = positions.reshape(
            self._grid_side, self._square_side, self._grid_side, self._square_side
        )
        self._positions: list[int] = by_square.transpose(0, 2, 1, 3).ravel().tolist()

    def load(self, instruction_set: str, weights: PackedWeights, pool: _native.Pool) -> None:
        self.plan = self.graph.compile(instruction_set, weights)
        self._pool = pool

    def encode(self, pixels: Floats) -> Generator[None, None, Floats]:
        """Yields at each of the graph's pauses, and returns the tile's embeddings."""
        # Split both sides into square, patch and pixel. Each patch becomes a row, colour by colour.
        side = (self._grid_side, self._square_side, self._patch_side)
        patches = pixels.reshape(*side, *side, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        rows = patches.reshape(len(self._positions), -1)
        rows = np.ascontiguousarray(panels.pad(rows, len(rows), panels.padded(rows.shape[1])))
        out = panels.empty_rows(self.tokens_per_tile, self._width)
        sequence = (self._positions, 0, (), ())
        for first, end in pairwise([0, *self.graph.pauses, None]):
            self.plan.run(
                self._pool, {0: out, 1: rows}, [sequence], first_op=first or 0, end_op=end
            )
            yield
        return out
