"""The whole contract between the text engine and a backend."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from inferry.core.events import Progress

Logits = NDArray[np.float32]


class Chunk(NamedTuple):
    """One sequence's share of a step: a prefill and a decode differ only in length."""

    tokens: list[int]
    start: int  # The position of the first token. Earlier ones are in the blocks.
    blocks: list[int]  # The block table, which covers these tokens too.
    outputs: Sequence[int]  # The positions whose logits are wanted, in ascending order.
    # What a tower gave for some of the tokens: each run's offset in the chunk, and its rows.
    embeddings: Sequence[tuple[int, NDArray[np.float32]]] = ()


class Tower(Protocol):
    tile_side: int  # In pixels.
    tokens_per_tile: int

    def encode(self, pixels: NDArray[np.float32]) -> Generator[None, None, NDArray[np.float32]]:
        """A row for each token of a [side][side][3] tile, a layer at a time.

        The decoder may run between two layers, but only one tile may be under way.
        """


class Backend(Protocol):
    """What every backend knows before it loads, so that the service can make room."""

    architecture: str
    precision: str
    device: str
    instruction_set: str  # Empty where a library chooses.
    weight_bytes: int
    working_bytes: int  # Its libraries and activations, beyond what any worker needs.

    def use_threads(self, threads: int) -> None:
        """Works with at most this many of its threads from now on."""

    def trim(self) -> None:
        """Gives back working memory and any cache, whose contents are lost."""

    def take_profile(self) -> dict[str, float]:
        """Seconds in each op since the last call."""


class TextBackend(Backend, Protocol):
    vocab_size: int
    max_context: int
    block_size: int  # Tokens in a block of the cache.
    block_bytes: int
    parameters: int  # Of the decoder.

    @property
    def tower(self) -> Tower | None:
        """None where the model cannot see."""

    def load(self, blocks: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        """Makes the weights ready, and a cache of this many blocks."""

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        """Runs one step, and returns a row for each wanted position, in order.

        Each layer stores every chunk's keys and values before any chunk attends, so a chunk may
        read blocks that another fills in the same step.
        """
