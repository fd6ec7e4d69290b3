"""What every backend offers, and the whole contract between the text engine and its backend."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from inferry.core.events import Progress
from inferry.core.results import Cost

if TYPE_CHECKING:
    from PIL.Image import Image

Logits = NDArray[np.float32]


class Abilities(NamedTuple):
    # Whether the blocks are the cache. If not, a sequence's `State` is, and blocks only count its
    # memory: no prefix is shared, and no token can be taken back.
    pages: bool
    splits_prompts: bool  # Whether a prompt may come in several chunks.


class Media(NamedTuple):
    """What a model takes beside the tokens of a prompt with images, in one chunk."""

    tensors: dict[str, Any]
    size: int  # In bytes.


@dataclass(eq=False)
class State:
    """What a backend without pages keeps for one sequence. It is dropped with the blocks."""

    media: Media | None = None
    value: Any = None


class Chunk(NamedTuple):
    """One sequence's share of a step: a prefill and a decode differ only in length."""

    tokens: list[int]
    start: int  # The position of the first token. Earlier ones are in the blocks.
    blocks: list[int]  # The block table, which covers these tokens too.
    outputs: Sequence[int]  # The positions whose logits are wanted, in ascending order.
    # What a tower gave for some of the tokens: each run's offset in the chunk, and its rows.
    embeddings: Sequence[tuple[int, NDArray[np.float32]]] = ()
    state: State | None = None


class Tower(Protocol):
    tile_side: int  # In pixels.
    tokens_per_tile: int

    def encode(self, pixels: NDArray[np.float32]) -> Generator[None, None, NDArray[np.float32]]:
        """A row for each token of a [side][side][3] tile, a layer at a time.

        The decoder may run between two layers, but only one tile may be under way.
        """


class Processor(Protocol):
    """For a model that encodes its images itself. Any thread may call it."""

    placeholders: list[str]  # The tokens that a chat template might write for an image.

    def expand(
        self, tokens: list[int], placeholder: str, images: "list[Image]"
    ) -> tuple[list[int], Media]:
        """Puts each image's tokens in its placeholder's place."""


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

    def take_profile(self) -> dict[str, Cost]:
        """By op, since the last call."""


class TextBackend(Backend, Protocol):
    vocab_size: int
    max_context: int
    block_size: int  # Tokens in a block of the cache.
    block_bytes: int
    parameters: int  # Of the decoder.
    abilities: Abilities  # Final only once it has loaded.
    supports_rollback: bool

    @property
    def tower(self) -> Tower | None:
        """A model that sees has either this or a processor."""

    @property
    def processor(self) -> Processor | None: ...

    def load(self, blocks: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        """Makes the weights ready, and a cache of this many blocks."""

    def copy_block(self, source: int, target: int) -> None:
        """Only for a backend with pages."""

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        """Runs one step, and returns a row for each wanted position, in order.

        Each layer stores every chunk's keys and values before any chunk attends, so a chunk may
        read blocks that another fills in the same step. After an error, no chunk's state is valid.
        """
