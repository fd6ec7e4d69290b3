"""The native vision tower: from a tile's pixels to the decoder's embeddings."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np

from inferry import _native
from inferry.backends.base import RECENT_IMAGE_TOKENS
from inferry.backends.native import machine, panels
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.vision import COLOURS, Ids, Pass, Places
from inferry.backends.native.graph import Graph
from inferry.backends.native.loading import load_packed
from inferry.backends.native.panels import Floats, padded
from inferry.backends.native.precision import PRECISIONS
from inferry.backends.native.tower_files import OpenedTower
from inferry.backends.native.weights import Layout
from inferry.core.errors import UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.options import AS_STORED
from inferry.core.results import Cost
from inferry.media.pixels import Pixels

# So many patches run at once. That bounds the activations, and how long other requests must wait.
SLICE_PATCHES = 1024
USUAL_TILE_TOKENS = 4096  # A worker has room to encode these. A request pays for more itself.
VISION_TOWER = "vision tower"


@dataclass
class _TileUnderWay:
    """All that is kept of a tile between two slices, but for the plan's keys and values."""

    pixels: Pixels
    grid: tuple[int, int]  # Its rows and columns of patches.
    states: Floats  # This and the next have a row for each patch.
    rotary: Floats
    embeddings: Floats  # A row for each token.


class NativeTower:
    """A vision tower with packed weights and a plan of its own, on the main model's threads."""

    def __init__(self, opened: OpenedTower, quant: str, decoder: Decoder) -> None:
        self._model = model = opened.model
        token_width = decoder.hidden_size
        if model.deepstack_count >= decoder.num_hidden_layers:
            raise UnsupportedModelError(f"{opened.path} has deepstack features for a last layer")
        # A tower is bound by arithmetic and not by memory, so 8 bits are its fastest form.
        self._quant = "q8" if quant in ("q4", AS_STORED) else quant
        self._precision = PRECISIONS[self._quant]
        self._graph = Graph(opened.tensors, self._precision)
        self._trace = model.trace(self._graph, token_width)
        if opened.is_whole_file and (unused := opened.tensors.unexpected()):
            raise UnsupportedModelError(
                f"{opened.path} has the tensor {unused[0]!r}, which is not supported"
            )
        self._layout = Layout(self._graph.weights.all)
        self._square = model.square_side**2  # The patches of one token.
        self._slice = max(1, SLICE_PATCHES // self._square) * self._square
        self._part_width = padded(token_width)
        self._has_rotary = any(each.writes == "rotary" for each in self._trace.passes)

        self.facts = (opened.tensors.fingerprint(), model, opened.preparation)
        self.preparation = opened.preparation
        self.deepstack_count = model.deepstack_count
        self.token_side = model.patch_size * model.square_side
        self.places_by_grid = model.places_by_grid
        self.embedding_bytes = (1 + model.deepstack_count) * self._part_width * 4
        self.weight_bytes = self._layout.size
        most_tokens = self.preparation.most_tile_pixels // self.token_side**2
        self.working_bytes = (
            self._slice * self._slice_bytes_per_patch()
            + self._bytes_to_encode(min(most_tokens, USUAL_TILE_TOKENS))
            + RECENT_IMAGE_TOKENS * self.embedding_bytes
        )

    def load(
        self, pool: _native.Pool, disk_quota: int, on_progress: Callable[[Progress], None]
    ) -> None:
        label = f"{self._quant}, {VISION_TOWER}"
        tensors = self._graph.tensors
        weights = load_packed(self._layout, tensors, label, pool, disk_quota, on_progress)
        self._plan = self._graph.compile(machine.instruction_set(), weights)
        self._pool = pool

    def extra_bytes(self, tokens: int) -> int:
        return self._bytes_to_encode(max(0, tokens - USUAL_TILE_TOKENS))

    def encode(self, pixels: Pixels) -> Generator[None, None, Floats]:
        """Yields after each slice of each pass, and returns the tile's embeddings."""
        rows, columns = (side // self._model.patch_size for side in pixels.shape[:2])
        patches = rows * columns
        tokens = patches // self._square
        tile = _TileUnderWay(
            pixels,
            (rows, columns),
            states=panels.empty_rows(patches, self._trace.states.width),
            rotary=panels.empty_rows(patches, self._trace.rotary.width if self._has_rotary else 0),
            embeddings=np.empty((tokens, self.embedding_bytes // 4), np.float32),
        )
        try:
            for each in self._trace.passes:
                for first in range(0, patches, self._slice):
                    self._run(each, tile, first, min(first + self._slice, patches))
                    yield
        finally:
            if self.extra_bytes(tokens):
                self._plan.trim()
        return tile.embeddings

    def trim(self) -> None:
        self._plan.trim()

    def take_profile(self) -> dict[str, Cost]:
        return {op: Cost(*cost) for op, cost in self._plan.take_profile().items()}

    def _run(self, current: Pass, tile: _TileUnderWay, first: int, end: int) -> None:
        """Runs a pass for the patches from `first` to `end`."""
        trace = self._trace
        arrays = {trace.states: tile.states[first:end], trace.rotary: tile.rotary[first:end]}
        ids = []
        if current is trace.passes[0] or current.writes == "rotary":
            places = self._places(tile, first, end)
            ids = [each.tolist() for each in places.ids]
            if places.shares is not None:
                arrays[trace.shares] = _padded_rows(places.shares)
        if current is trace.passes[0]:
            arrays[trace.pixels] = self._patch_rows(tile, first, end)

        # A pass has read its input before it writes, so the states can change in place.
        if current.writes == "states":
            arrays[current.output] = arrays[trace.states]
        elif current.writes == "rotary":
            arrays[current.output] = arrays[trace.rotary]
        elif current.writes == "embedding":
            tokens = (end - first) // self._square
            arrays[current.output] = panels.empty_rows(tokens, self._part_width)
        self._plan.run(
            self._pool,
            {self._graph.tensor_of(value): array for value, array in arrays.items()},
            [([0] * (end - first), first, (), ())],
            first_op=current.first_op,
            end_op=current.end_op,
            other_ids=ids,
            whole_length=len(tile.states),
        )
        if current.writes == "embedding":
            own_rows = tile.embeddings[first // self._square : end // self._square]
            column = current.part * self._part_width
            own_rows[:, column : column + self._part_width] = arrays[current.output]

    def _places(self, tile: _TileUnderWay, first: int, end: int) -> Places:
        return self._model.places(*self._rows_and_columns(tile, first, end), tile.grid)

    def _rows_and_columns(self, tile: _TileUnderWay, first: int, end: int) -> tuple[Ids, Ids]:
        """The patches run square by square, and within a square row by row."""
        side = self._model.square_side
        square, within = np.divmod(np.arange(first, end), self._square)
        square_row, square_column = np.divmod(square, tile.grid[1] // side)
        return square_row * side + within // side, square_column * side + within % side

    def _patch_rows(self, tile: _TileUnderWay, first: int, end: int) -> Floats:
        """Each patch becomes a row, colour by colour."""
        side = self._model.patch_size
        by_patch = tile.pixels.reshape(tile.grid[0], side, tile.grid[1], side, COLOURS)
        rows, columns = self._rows_and_columns(tile, first, end)
        values = self.preparation.normalize(by_patch[rows, :, columns])
        return _padded_rows(np.moveaxis(values, -1, 1).reshape(end - first, -1))

    def _slice_bytes_per_patch(self) -> int:
        """The passes write into the tile's own arrays. Pixels are doubles, and twice floats."""
        written = sum(each.output.bytes_per_token for each in self._trace.passes)
        return self._graph.activation_bytes() - written + 4 * self._trace.pixels.bytes_per_token

    def _bytes_to_encode(self, tokens: int) -> int:
        """For the states of all patches, their rotary table, and one layer's keys and values."""
        heads = self._model.heads
        block = heads.key_values * _native.head_bytes(heads.size, self._precision.cache_bits)
        block += _native.OWN_PAGE_PADDING
        per_patch = self._trace.states.bytes_per_token + self._trace.rotary.bytes_per_token
        return tokens * self._square * (per_patch + block // _native.BLOCK_TOKENS)


def _padded_rows(rows: Floats) -> Floats:
    return np.ascontiguousarray(panels.pad(rows, len(rows), padded(rows.shape[1])))
