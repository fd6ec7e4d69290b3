"""Image tiles in a prompt, and the queue that turns them into embeddings."""

import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.backends.base import Tower
from inferry.core.reports import Step

Floats = NDArray[np.float32]

CACHE_BYTES = 2**24


@dataclass(eq=False)
class Tile:
    """A square of an image, first as pixels and then as the tower's embedding."""

    digest: bytes  # Of its pixels.
    pixels: Callable[[], Floats] | None  # Until it is encoded.
    embedding: Floats | None = None


class Placed(NamedTuple):
    """The positions that a tile's embedding fills."""

    start: int
    end: int
    tile: Tile


class TileError(Exception):
    """An error, which is its cause, came up while one tile was being encoded."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile


class TileEncoder:
    """Runs tiles through the tower, a few layers at a time.

    It keeps recent embeddings by content, so that a blank or repeated tile is encoded once.
    """

    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._known: OrderedDict[bytes, Floats] = OrderedDict()
        self._under_way: tuple[bytes, Generator[None, None, Floats]] | None = None

    def work(self, tiles: Iterable[Tile], seconds: float) -> Step:
        """Fills in the tiles in order, until the time is up."""
        start = time.perf_counter()
        finished = 0
        # A tile that is half done comes first, if anyone still wants it.
        begun = self._under_way and self._under_way[0]
        for tile in sorted(tiles, key=lambda tile: tile.digest != begun):
            while tile.digest not in self._known and time.perf_counter() - start < seconds:
                try:
                    was_last = self._run_layer(tile)
                except Exception as error:
                    self.forget()
                    raise TileError(tile) from error
                if was_last:
                    finished += 1
            if tile.digest in self._known:
                self._known.move_to_end(tile.digest)
                tile.embedding = self._known[tile.digest]
                tile.pixels = None
        return Step(time.perf_counter() - start, 0, 0, 0, 0, finished)

    def forget(self) -> None:
        self._known.clear()
        self._under_way = None

    def _run_layer(self, tile: Tile) -> bool:
        """Returns whether it was the last."""
        if self._under_way is None or self._under_way[0] != tile.digest:
            assert tile.pixels
            self._under_way = (tile.digest, self._tower.encode(tile.pixels()))
        try:
            next(self._under_way[1])
        except StopIteration as done:
            self._known[tile.digest] = done.value
            self._under_way = None
            while len(self._known) > max(1, CACHE_BYTES // done.value.nbytes):
                self._known.popitem(last=False)
            return True
        return False
