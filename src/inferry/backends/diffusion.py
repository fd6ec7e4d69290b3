"""The whole contract between the image engine and its backend."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from inferry.backends.base import Backend
from inferry.checkpoints.lora import LoraFile, Target
from inferry.core.events import Progress
from inferry.core.images import ImageDefaults, ImageSettings, Size, Stage

if TYPE_CHECKING:
    from PIL.Image import Image

Loras = Sequence[tuple[LoraFile, float]]  # Each with its scale.


class Embeddings(NamedTuple):
    """What the text encoders made of a job's prompts, by the names of the pipeline's arguments."""

    tensors: dict[str, Any]
    size: int  # In bytes.


class Watcher(Protocol):
    """Hears from the backend while it works. Either method may raise, to end the work."""

    def pulse(self) -> None:
        """Called often, between layers."""

    def loading(self, progress: Progress) -> None: ...


class DiffusionBackend(Backend, Protocol):
    """A text-to-image model as three stages, whose weights can be loaded and released one by one.

    One thread does the work. Any thread may call `use_threads`, `check`, and the other methods
    that read no weights.
    """

    scheduler: str
    defaults: ImageDefaults
    size_step: int  # A picture's sides are multiples of it.
    layers: Mapping[str, Sequence[Target]]  # By every name that a LoRA file may give them.
    stages: Mapping[Stage, Sequence[str]]  # The names of each stage's parts.

    def stage_bytes(self, stage: Stage) -> int:
        """What the stage's weights take of the machine's own memory, as opposed to a GPU's."""

    def activation_bytes(self, stage: Stage, size: Size) -> int:
        """An estimate of what the stage's activations take of the machine's own memory."""

    def device_bytes(self) -> int:
        """What it holds of a GPU's memory now."""

    def start(self, threads: int, may_stay_loaded: bool) -> bool:
        """Gets ready, and reads no weights. Returns whether all of them may stay on the device."""

    def pack(self, threads: int, on_progress: Callable[[Progress], None]) -> None:
        """Fills the disk cache, as the first picture otherwise does."""

    def check(self, settings: ImageSettings) -> None:
        """Refuses what this model would cut short, ignore or fail on."""

    def tile_for(self, size: Size) -> int | None:
        """The side of the VAE's tiles, or None if such a picture is decoded whole."""

    def is_guided(self, settings: ImageSettings) -> bool:
        """Whether a second prompt is encoded, to steer away from."""

    def using(self, stage: Stage, loras: Loras, watcher: Watcher) -> AbstractContextManager[None]:
        """Loads the stage's weights unless they are there. The LoRAs last only for the block."""

    def release(self, stage: Stage) -> None: ...

    def encode(self, settings: ImageSettings) -> Embeddings: ...

    def denoise(
        self, settings: ImageSettings, embeddings: Embeddings, on_step: Callable[[int], None]
    ) -> Any:
        """Gives the latents. `on_step` gets the number of steps that are done."""

    def decode(self, settings: ImageSettings, latents: Any) -> tuple["Image", bool]:
        """Gives the picture, and whether a safety checker has made it black."""
