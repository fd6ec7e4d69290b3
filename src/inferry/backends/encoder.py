"""The whole contract between pipelines and a backend."""

from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from inferry.backends.base import Backend
from inferry.core.events import Progress
from inferry.core.results import TensorInfo

if TYPE_CHECKING:
    from PIL.Image import Image

# One text, picture or row: its tensors by name, with no batch dimension and no padding.
Item = dict[str, NDArray[Any]]

# The names of inputs and outputs, which are those of transformers.
TOKENS = "input_ids"
TOKEN_TYPES = "token_type_ids"
MASK = "attention_mask"
POSITIONS = "position_ids"
PIXELS = "pixel_values"
PIXEL_MASK = "pixel_mask"
HIDDEN = "last_hidden_state"
LOGITS = "logits"
BOXES = "pred_boxes"
STARTS = "start_logits"
ENDS = "end_logits"


class EncoderBackend(Backend, Protocol):
    """A model that maps items to outputs in one pass. Its fields are set once it has loaded."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    max_length: int | None  # In tokens, where it has a bound of its own.
    labels: list[str | int]  # Those that the weights themselves name.
    pads: bool  # Whether a batch costs as if each item were as long as its longest.
    batch_size: int  # The tokens, or their like, that make an efficient batch.

    def load(self, threads: int, on_progress: Callable[[Progress], None]) -> None: ...

    def picture(self, image: "Image") -> Item:
        """The model's inputs for an RGB image. Any thread may call it."""

    def run(self, items: Sequence[Item], outputs: Sequence[str]) -> list[Item]:
        """The named outputs for each item. Texts may differ in length, and nothing else may."""


@runtime_checkable
class LongTextBackend(Protocol):
    """An encoder backend that runs a long text apart: in steps, and in memory that it borrows."""

    def borrowed_bytes(self, tokens: int) -> int:
        """What such a text needs while it runs; or 0, if `run` should have it."""

    def run_in_steps(self, item: Item, outputs: Sequence[str]) -> Generator[None, None, Item]:
        """`run` may be called between the steps, but only one text may be in steps at a time."""
