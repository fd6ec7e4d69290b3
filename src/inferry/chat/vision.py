"""A prompt's images: the tokens that stand for them, and their tiles."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

from inferry.backends.base import Media, Processor, Tower
from inferry.chat.template import read_templates
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core import checks
from inferry.core.chat import Detail, ImageInput
from inferry.core.errors import CheckpointError, InvalidRequestError, UnsupportedModelError
from inferry.core.limits import Limits
from inferry.engine.tiles import Placed, Tile
from inferry.media import images
from inferry.media.tiling import FRAME, IMAGE, Cut, Tiling


class Picture(NamedTuple):
    """One page of an image, of which only the header has been read."""

    pages: images.Pages
    page: int
    cut: Cut
    start: int  # Where its tokens begin.


# Called once the prompt is known to fit, it gives what the backend needs of the images.
Pictures = Callable[[], tuple[list[Placed], Media | None]]


class Vision(Protocol):
    """Any thread may call it."""

    placeholder: str
    tile_bytes: int

    def expand(self, tokens: list[int], given: list[ImageInput]) -> tuple[list[int], Pictures]:
        """Puts each image's tokens in its placeholder's place."""


def _check_places(count: int, given: list[ImageInput]) -> None:
    if count != len(given):
        raise InvalidRequestError(
            f"the model's chat template has a place for {count} images, and there are {len(given)}",
            param="messages",
        )


class ProcessedVision:
    """For a backend that encodes images itself."""

    tile_bytes = 0

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, processor: Processor, limits: Limits
    ) -> None:
        images.trust_our_own_limit()
        templates = read_templates(checkpoint, tokenizer.config, tokenizer.roles).values()
        known = [each for each in processor.placeholders if tokenizer.token_id(each) is not None]
        if not known:
            raise UnsupportedModelError(
                f"the processor of {checkpoint.source} names no image token"
            )
        self.placeholder = max(known, key=lambda each: any(each in one.source for one in templates))
        self._token = tokenizer.token_id(self.placeholder) or 0
        self._processor, self._limits, self._decoding = processor, limits, threading.Lock()

    def expand(self, tokens: list[int], given: list[ImageInput]) -> tuple[list[int], Pictures]:
        _check_places(tokens.count(self._token), given)
        for image in given:
            checks.one_of("detail, on the torch backend,", image.detail, ("auto", "high"))
        files = [images.Pages.of(image, self._limits) for image in given]
        counts = (len(file.sizes) for file in files)
        repeated = [
            each
            for token in tokens
            for each in [token] * (next(counts) if token == self._token else 1)
        ]
        pixels = sum(width * height for file in files for width, height in file.sizes)
        self._limits.enforce("image_pixels", pixels, "messages", "pixels in all")
        with self._decoding:
            pictures = [file.decode(page) for file in files for page in range(len(file.sizes))]
            expanded, media = self._processor.expand(repeated, self.placeholder, pictures)
        return expanded, lambda: ([], media)


class TiledVision:
    """For a backend with a tower."""

    placeholder = IMAGE

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        tower: Tower,
        limits: Limits,
        upscale: bool,
    ) -> None:
        images.trust_our_own_limit()
        self._tokenizer, self._limits, self._length = tokenizer, limits, tower.tokens_per_tile
        self._usual_detail: Detail = "high" if upscale else "original"
        self._decoding = threading.Lock()  # One at a time, since a decoded image can be huge.
        self._tiling = _read_tiling(checkpoint)
        self._token = tokenizer.token_id(IMAGE)
        if self._tiling.side != tower.tile_side or None in (self._token, tokenizer.token_id(FRAME)):
            raise CheckpointError(
                f"the processor or tokenizer of {checkpoint.source} does not fit its model"
            )
        self.tile_bytes = 3 * tower.tile_side**2

    def expand(self, tokens: list[int], given: list[ImageInput]) -> tuple[list[int], Pictures]:
        _check_places(tokens.count(self._token or 0), given)
        expanded: list[int] = []
        pictures, remaining = [], iter(given)
        for token in tokens:
            if token != self._token:
                expanded.append(token)
                continue
            image = next(remaining)
            pages = images.Pages.of(image, self._limits)
            for page, size in enumerate(pages.sizes):
                cut = self._tiling.plan(
                    size, self._usual_detail if image.detail == "auto" else image.detail
                )
                pictures.append(Picture(pages, page, cut, len(expanded)))
                expanded += self._tokenizer.encode(
                    cut.markup(self._length), add_special_tokens=False
                ).ids
        return expanded, lambda: (list(self._place(expanded, pictures)), None)

    def _place(self, tokens: list[int], pictures: list[Picture]) -> Iterator[Placed]:
        """Decodes the pictures, and lets go of each once it is cut."""
        while pictures:
            pages, page, cut, at = pictures.pop(0)
            with self._decoding:
                tiles = self._tiling.tiles(pages.decode(page), cut)
                del pages
            for pixels in tiles:
                start = tokens.index(self._token or 0, at)
                at = start + self._length
                digest = hashlib.sha256(pixels.tobytes()).digest()
                yield Placed(start, at, Tile(digest, partial(self._tiling.normalize, pixels)))


def _read_tiling(checkpoint: Checkpoint) -> Tiling:
    nested = checkpoint.read_optional("processor_config.json").get("image_processor")
    if nested is None:
        return checkpoint.read_json("preprocessor_config.json", Tiling)
    try:
        return checks.record("image_processor", nested, Tiling)
    except InvalidRequestError as error:
        raise CheckpointError(f"{checkpoint.folder / 'processor_config.json'}: {error}") from None
