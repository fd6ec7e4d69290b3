"""Image tiles in a prompt, and the queue that turns them into embeddings."""

import time
from collections import OrderedDict
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.backends.base import RECENT_IMAGE_TOKENS, Tower
from inferry.core.cache_layout import SNAPSHOT_INTERVAL
from inferry.core.reports import Step

Floats = NDArray[np.float32]

# A prompt that parts from a cached one after an image resumes no further back than this.
TAIL_TOKENS = SNAPSHOT_INTERVAL


@dataclass(eq=False)
class Tile:
    """An image or a square of one, first as pixels and then as the tower's embedding."""

    digest: bytes  # Of its pixels and its shape.
    pixels: NDArray[np.uint8] | None  # Until it has all of its embedding.
    embedding: Floats | None = None  # A row for each of its tokens, or only for the last ones.


class Placed(NamedTuple):
    """The positions that a tile's embedding fills."""

    start: int
    end: int
    tile: Tile
    columns: int = 0  # Where its tokens' rotary positions are their rows and columns.

    @property
    def first_encoded(self) -> int:
        """The position from which its embedding is there."""
        embedding = self.tile.embedding
        return self.end if embedding is None else self.end - len(embedding)


def sectioned_positions(tiles: list[Placed], start: int, end: int) -> NDArray[np.int64] | None:
    """`Chunk.positions` for the tokens from `start` to `end`.

    An image that begins at p has the positions (p, p + row, p + column), and the text after it goes
    on from the highest of those.
    """
    grids = [placed for placed in tiles if placed.columns and placed.start < end]
    if not grids:
        return None
    places = np.arange(start, end)
    positions = np.tile(places, (3, 1))
    skipped = 0  # How far the positions have fallen behind the places.
    for placed in grids:
        if placed.end > start:
            is_within = (places >= placed.start) & (places < placed.end)
            rows, columns = np.divmod(places[is_within] - placed.start, placed.columns)
            offsets = np.stack([np.zeros_like(rows), rows, columns])
            positions[:, is_within] = placed.start - skipped + offsets
        tokens = placed.end - placed.start
        skipped += tokens - max(tokens // placed.columns, placed.columns)
        after = max(0, placed.end - start)
        positions[:, after:] = places[after:] - skipped
    return positions


class TileError(Exception):
    """An error, which is its cause, came up while one tile was being encoded."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile


class _Known(NamedTuple):
    """A recent embedding."""

    rows: Floats
    is_whole: bool  # Otherwise they are the last ones.


class TileEncoder:
    """Runs tiles through the tower, a few of its steps at a time.

    It keeps recent embeddings by content, so that a blank or repeated tile is encoded once. Of a
    large one it keeps the end for longer, which is all that a second question about it needs.
    """

    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._known: OrderedDict[bytes, _Known] = OrderedDict()  # The latest comes last.
        self._under_way: tuple[bytes, Generator[None, None, Floats]] | None = None

    def work(self, tiles: Iterable[Tile], seconds: float) -> Step:
        """Fills in the tiles in order, until the time is up. Each lacks some rows that it needs."""
        start = time.perf_counter()
        finished = 0
        # A tile that is half done comes first, if anyone still wants it.
        begun = self._under_way and self._under_way[0]
        for tile in sorted(tiles, key=lambda tile: tile.digest != begun):
            while not self._recall(tile) and time.perf_counter() - start < seconds:
                try:
                    was_last = self._run_step(tile)
                except Exception as error:
                    self.forget()
                    raise TileError(tile) from error
                if was_last:
                    finished += 1
        self._make_room()
        return Step(time.perf_counter() - start, 0, 0, 0, 0, finished)

    def keep_only_for(self, tiles: Iterable[Tile]) -> None:
        """Gives up the tile that is under way, and its memory, unless it is one of these."""
        if self._under_way and all(tile.digest != self._under_way[0] for tile in tiles):
            self._under_way = None

    def forget(self) -> None:
        self._known.clear()
        self._under_way = None

    def _recall(self, tile: Tile) -> bool:
        """Gives a tile a recent embedding, if that has more rows than its own."""
        known = self._known.get(tile.digest)
        if known is None or (tile.embedding is not None and len(tile.embedding) >= len(known.rows)):
            return False
        self._known.move_to_end(tile.digest)
        tile.embedding = known.rows
        if known.is_whole:
            tile.pixels = None
        return True

    def _run_step(self, tile: Tile) -> bool:
        """Returns whether it was the last."""
        if self._under_way is None or self._under_way[0] != tile.digest:
            assert tile.pixels is not None
            self._under_way = (tile.digest, self._tower.encode(tile.pixels))
        try:
            next(self._under_way[1])
        except StopIteration as done:
            self._known[tile.digest] = _Known(done.value, is_whole=True)
            self._under_way = None
            return True
        return False

    def _make_room(self) -> None:
        """First cuts embeddings to their ends, and then drops them, the oldest first."""
        excess = sum(len(known.rows) for known in self._known.values()) - RECENT_IMAGE_TOKENS
        for digest, (rows, _) in list(self._known.items()):
            if excess > 0 and len(rows) > TAIL_TOKENS:
                self._known[digest] = _Known(rows[-TAIL_TOKENS:].copy(), is_whole=False)
                excess -= len(rows) - TAIL_TOKENS
        while excess > 0:
            _, oldest = self._known.popitem(last=False)
            excess -= len(oldest.rows)
