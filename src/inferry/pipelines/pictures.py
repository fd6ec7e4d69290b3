"""Pictures as an encoder's items."""

from typing import Any

from inferry.backends.encoder import PIXEL_MASK, Item
from inferry.checkpoints.kinds import PREPROCESSOR
from inferry.core.chat import ImageInput
from inferry.core.errors import InvalidRequestError
from inferry.pipelines.task import Task


class PicturePreprocessor:
    """Turns images into items. Making one refuses a model that takes no picture."""

    def __init__(self, task: Task[Any]) -> None:
        encoder = task.encoder
        self._encoder = encoder
        inputs = encoder.backend.inputs
        ranks = [len(each.shape) for each in inputs if each.name != PIXEL_MASK]
        if ranks != [4]:  # One input: batch, channel, row and column.
            task.refuse(
                f"its inputs are {', '.join(each.name for each in inputs)}, and not a picture"
            )
        if not encoder.checkpoint.has(PREPROCESSOR):
            task.refuse(f"it has no {PREPROCESSOR}")
        from PIL import Image  # Slow to import.

        # A trial, so that a preprocessing that the backend does not know is refused now.
        encoder.backend.picture(Image.new("RGB", (32, 32)))

    def item(self, image: ImageInput) -> tuple[Item, tuple[int, int]]:
        """The item, and the upright picture's width and height."""
        from inferry.media import images

        images.trust_our_own_limit()
        pages = images.ImageFile.of(image, self._encoder.limits)
        if len(pages.sizes) > 1:
            raise InvalidRequestError(
                f"{image.name} has {len(pages.sizes)} pages; give each as an input"
            )
        picture = pages.decode(0)
        return self._encoder.backend.picture(picture), picture.size
