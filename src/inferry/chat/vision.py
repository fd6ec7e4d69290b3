"""A prompt's images: the tokens that stand for them, and their tiles."""

import hashlib
from collections.abc import Callable, Iterator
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
from inferry.media.pixels import TilePlan
from inferry.system.turns import Turns

# Qwen's chat templates write these around a placeholder. Other models' markup brings its own.
IMAGE_OPENING, IMAGE_CLOSING = "<|vision_start|>", "<|vision_end|>"


class PlannedPage(NamedTuple):
    """One page of an image, of which only the header has been read."""

    pages: images.ImageFile
    page: int
    cut: TilePlan
    start: int  # Where its tokens begin.


# Gives what the backend needs of the images. It is called once the prompt is known to fit.
LoadImages = Callable[[], tuple[list[Placed], Media | None]]


class Vision(Protocol):
    """How one model's prompts take images. Any thread may call it."""

    placeholder: str  # The token that the chat template writes for each image.

    def expand(self, tokens: list[int], given: list[ImageInput]) -> tuple[list[int], LoadImages]:
        """Puts each image's tokens in its placeholder's place."""

    def held_bytes(self, tiles: list[Placed]) -> int:
        """The memory that a request's tiles take while it runs."""


def _check_placeholders(count: int, given: list[ImageInput]) -> None:
    if count != len(given):
        raise InvalidRequestError(
            f"the model's chat template has a place for {count} images, and there are {len(given)}",
            param="messages",
        )


def _place_for_each_page(
    tokens: list[int], placeholder: int, files: list[images.ImageFile], tokenizer: Tokenizer
) -> list[int]:
    """The prompt as it would be if each page of a file had been given as an image."""
    opening, closing = tokenizer.token_id(IMAGE_OPENING), tokenizer.token_id(IMAGE_CLOSING)
    page_counts = iter([len(file.sizes) for file in files])
    repeated: list[int] = []
    for token in tokens:
        further_pages = []
        if token == placeholder:
            next_page = [placeholder]
            if opening is not None and closing is not None and repeated[-1:] == [opening]:
                next_page = [closing, opening, placeholder]
            further_pages = next_page * (next(page_counts) - 1)
        repeated += [token, *further_pages]
    return repeated


class ProcessedVision:
    """Vision through transformers' processor, for a backend that encodes images itself."""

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
        template_source = "".join(template.source for template in templates)
        in_template = [each for each in known if each in template_source]
        self.placeholder = (in_template or known)[0]
        self._token = tokenizer.token_id(self.placeholder) or 0
        self._tokenizer = tokenizer
        self._processor = processor
        self._limits = limits
        self._decoding = Turns(1)  # One at a time, since a decoded image can be huge.

    def expand(self, tokens: list[int], given: list[ImageInput]) -> tuple[list[int], LoadImages]:
        _check_placeholders(tokens.count(self._token), given)
        for image in given:
            checks.one_of("detail, on the torch backend,", image.detail, ("auto", "high"))
        files = [images.ImageFile.of(image, self._limits) for image in given]
        repeated = _place_for_each_page(tokens, self._token, files, self._tokenizer)
        pixels = sum(width * height for file in files for width, height in file.sizes)
        self._limits.enforce("image_pixels", pixels, "messages", "pixels in all")
        with self._decoding.take():
            pictures = [file.decode(page) for file in files for page in range(len(file.sizes))]
            expanded, media = self._processor.expand(repeated, self.placeholder, pictures)
        return expanded, lambda: ([], media)

    def held_bytes(self, tiles: list[Placed]) -> int:
        return 0


class TiledVision:
    """Vision through tiles that we cut, for a backend with a vision tower."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        tower: Tower,
        limits: Limits,
        upscale: bool,
    ) -> None:
        images.trust_our_own_limit()
        self._tokenizer = tokenizer
        self._limits = limits
        self._tower = tower
        self._usual_detail: Detail = "high" if upscale else "original"
        self._decoding = Turns(1)  # One at a time, since a decoded image can be huge.
        self._preparation = tower.preparation
        self.placeholder = tower.preparation.placeholder
        for marker in tower.preparation.markers:
            if tokenizer.token_id(marker) is None:
                raise CheckpointError(
                    f"the tokenizer of {checkpoint.source} does not fit its vision tower, "
                    f"because it lacks the token {marker}"
                )
        self._token = tokenizer.token_id(self.placeholder) or 0

    def expand(self, tokens: list[int], given: list[ImageInput]) -> tuple[list[int], LoadImages]:
        _check_placeholders(tokens.count(self._token), given)
        expanded: list[int] = []
        planned = []
        files = [images.ImageFile.of(image, self._limits) for image in given]
        remaining = (
            (image, file, page)
            for image, file in zip(given, files, strict=True)
            for page in range(len(file.sizes))
        )
        for token in _place_for_each_page(tokens, self._token, files, self._tokenizer):
            if token != self._token:
                expanded.append(token)
                continue
            image, file, page = next(remaining)
            detail = self._usual_detail if image.detail == "auto" else image.detail
            cut = self._preparation.plan(file.sizes[page], detail)
            planned.append(PlannedPage(file, page, cut, len(expanded)))
            markup = self._preparation.markup(cut, self._tower.token_side)
            expanded += self._tokenizer.encode(markup, add_special_tokens=False).ids
        return expanded, lambda: (list(self._place_tiles(expanded, planned)), None)

    def held_bytes(self, tiles: list[Placed]) -> int:
        """Each is held as pixels and then as an embedding, and they are encoded one by one."""
        tower = self._tower
        counts = [placed.end - placed.start for placed in tiles]
        token_bytes = max(3 * tower.token_side**2, tower.embedding_bytes)
        return sum(counts) * token_bytes + tower.extra_bytes(max(counts, default=0))

    def _place_tiles(self, tokens: list[int], planned: list[PlannedPage]) -> Iterator[Placed]:
        """Decodes the pages, and lets go of each once it is cut into tiles."""
        while planned:
            pages, page, cut, searched = planned.pop(0)
            with self._decoding.take():
                tiles = self._preparation.tiles(pages.decode(page), cut)
                del pages
            for pixels in tiles:
                start = tokens.index(self._token, searched)
                rows, columns = (side // self._tower.token_side for side in pixels.shape[:2])
                end = start + rows * columns
                digest = hashlib.sha256(f"{rows} by {columns}:".encode())
                digest.update(pixels.data)
                tile = Tile(digest.digest(), pixels)
                yield Placed(start, end, tile, columns if self._tower.places_by_grid else 0)
                searched = end
