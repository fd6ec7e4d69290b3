"""What every backend offers, and the whole contract between the text engine and its backend."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from inferry.core.cache_layout import CacheLayout
from inferry.core.events import Progress
from inferry.core.results import Cost

if TYPE_CHECKING:
    from PIL.Image import Image

    from inferry.media.pixels import Preparation

Logits = NDArray[np.float32]
HiddenStates = NDArray[np.float32]  # A row for each token, as the output head takes it.

RECENT_IMAGE_TOKENS = 6144  # The engine keeps so many of a tower's latest rows.


class Media(NamedTuple):
    """What a model takes beside the tokens of a prompt with images, in one chunk."""

    tensors: dict[str, Any]
    size: int  # In bytes.


@dataclass(eq=False)
class BackendState:
    """What a backend keeps for one sequence, where its cache is not paged."""

    media: Media | None = None
    value: Any = None  # It is dropped when the sequence gives up its pages.


class Chunk(NamedTuple):
    """One sequence's share of a step: a prefill and a decode differ only in length."""

    tokens: list[int]
    start: int  # The position of the first token. The cache has the earlier ones.
    logit_positions: Sequence[int]  # Those whose logits are wanted, in ascending order.
    # For each group of the cache, the pages of its blocks, with -1 for an absent one. An attention
    # group lists its blocks by position. A recurrent group lists the state at `start`, and then
    # where to save the state at each of `state_ends`. One of those may be the state at `start`.
    page_tables: Sequence[Sequence[int]] = ()
    state_ends: Sequence[int] = ()  # Lengths of the sequence, in ascending order.
    # What a tower gave for some of the tokens: each run's offset in the chunk, and its rows.
    embeddings: Sequence[tuple[int, NDArray[np.float32]]] = ()
    # Each token's time, row and column, as [3][token], where they are not all its position.
    positions: NDArray[np.int64] | None = None
    state: BackendState | None = None
    # Receives the final hidden states of the chunk's last tokens, as many as it has rows.
    hidden_out: HiddenStates | None = None
    # For a prediction head: for each token, the final hidden state of the token before it.
    hidden_in: HiddenStates | None = None


class StepWork(NamedTuple):
    """What a model's step has to do, from which the engine first guesses how long one takes."""

    products: int  # For a token of a prompt.
    shared_bytes: int  # The weights that a step reads once, however many tokens it has.
    own_bytes: int = 0  # What each token reads for itself, such as its experts.
    own_pool_bytes: int = 0  # What those are chosen from. Tokens that choose alike share a reading.

    def bytes_read(self, tokens: int) -> float:
        if not self.own_bytes:
            return self.shared_bytes
        pool = max(self.own_bytes, self.own_pool_bytes)
        unread = (1 - self.own_bytes / pool) ** tokens
        return self.shared_bytes + pool * (1 - unread)


class Tower(Protocol):
    """A vision tower, which turns tiles of an image into embeddings for the decoder."""

    preparation: "Preparation"  # How an image becomes tiles.
    token_side: int  # Each square of a tile with a side of so many pixels makes a token.
    # Whether those tokens' positions are their rows and columns, as `Chunk.positions` gives them.
    places_by_grid: bool
    embedding_bytes: int  # For each token.

    def extra_bytes(self, tokens: int) -> int:
        """What encoding a tile of so many tokens takes, beyond the backend's working bytes."""

    def encode(self, pixels: NDArray[np.uint8]) -> Generator[None, None, NDArray[np.float32]]:
        """A row for each token of a [height][width][3] tile, in many short steps.

        The decoder may run between two steps, but only one tile may be under way.
        """


class Processor(Protocol):
    """Prepares images for a model that encodes them itself. Any thread may call it."""

    placeholders: list[str]  # The tokens that a chat template might write for an image.

    def expand(
        self, tokens: list[int], placeholder: str, images: "list[Image]"
    ) -> tuple[list[int], Media]:
        """Puts each image's tokens in its placeholder's place."""


class CacheMemory(Protocol):
    """The bytes of a paged cache, which mean nothing to the engine. Any thread may call it."""

    # Two caches have the same one only if the same tokens and pixels give them the same bytes.
    identity: str

    def of_block(self, group: int, pages: Sequence[int]) -> list[memoryview]:
        """Writable views of what a block of this group keeps in these pages."""


class Drafter(Protocol):
    """A small model, or a checkpoint's prediction head, that guesses the main model's tokens.

    It has a paged cache of its own. The main backend loads it, counts its memory and trims it.
    """

    name: str  # For the model's description.
    vocab_size: int
    max_context: int
    step_work: StepWork
    cache_layout: CacheLayout
    cache_pages: int
    hidden_size: int  # A head needs `Chunk.hidden_in` of this width. For a whole model it is 0.

    def copy_page(self, source: int, target: int) -> None: ...

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        """As `TextBackend.forward`."""


class Backend(Protocol):
    """Whatever runs a model. It knows its fields before it loads, so that room can be made."""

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
    """Runs a decoder, one step at a time. The engine decides what goes into each step."""

    vocab_size: int
    max_context: int
    step_work: StepWork
    cache_layout: CacheLayout
    kv: str  # How its cache keeps keys and values. Empty where a library chooses.
    supports_rollback: bool  # Whether the tokens of a wrong draft can be taken back.
    splits_prompts: bool  # Whether a prompt may come in several chunks. Final once it has loaded.

    @property
    def drafter(self) -> Drafter | None:
        """Final once it has loaded."""

    @property
    def tower(self) -> Tower | None:
        """A model that sees has either this or a processor."""

    @property
    def processor(self) -> Processor | None: ...

    @property
    def why_no_tower(self) -> str:
        """What was wrong with a tower that it has left out, if anything."""

    def load(self, pages: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        """Makes the weights ready, and a cache of this many pages."""

    def copy_page(self, source: int, target: int) -> None:
        """It is called only where the cache is paged."""

    def cache_memory(self) -> CacheMemory | None:
        """Once it has loaded. None where the cache cannot be saved."""

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        """Runs one step, and returns a row for each wanted position, in order.

        A chunk may read what another writes in the same step. So each attention layer stores every
        chunk's keys and values before any chunk attends, and each recurrent layer takes the chunks
        in order. After an error, no chunk's cache is valid.
        """
