"""Reading documents: one into memory, or many into a folder."""

import asyncio
import contextlib
import functools
import hashlib
import io
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from PIL import Image, ImageSequence

from inferry.batch.client import Client, model_identity, open_runner
from inferry.batch.profile import Profile
from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.paths import expand_home
from inferry.documents.conversion import Conversion, Outcome
from inferry.documents.document import Document
from inferry.documents.lazy_runner import LazyRunner
from inferry.documents.options import ReadOptions, TextLayer
from inferry.documents.outputs import OutputOptions
from inferry.documents.pages import PageMaker
from inferry.documents.pictures import embed_pictures
from inferry.documents.ranges import PageRanges, PagesInput
from inferry.documents.records import Page
from inferry.documents.renderer import Renderer, Source
from inferry.media.images import ImageSource, to_rgb
from inferry.system.concurrency import Gate, for_each, run_blocking
from inferry.system.files import file_digest, printable
from inferry.system.spans import span

PAGES_AT_ONCE = 4  # Enough to share the decoder's passes, and few enough for flat memory.

PathInput = str | os.PathLike[str]
OnPicture = Callable[[Page, Image.Image | None], Awaitable[object]]


class Ocr:
    """Reads PDFs and images, from their own text or with a vision model as its profile says.

    `Session.ocr` makes one for a local model. For a server's model, make one from a batch client.

    With `follow_target`, the client's target says how many pages are in flight, in place of
    `pages_at_once`. A cluster's number follows its replicas as they come and go.
    """

    def __init__(
        self,
        client: Client,
        *,
        pages_at_once: int | None = None,
        limits: Limits | None = None,
        follow_target: bool = False,
    ) -> None:
        self._client = client
        self._choose_profile: Callable[[], Profile] | None = None
        self._limits = limits or Limits()
        self._follow_target = follow_target
        if pages_at_once is None:
            pages_at_once = PAGES_AT_ONCE
        self._pages_at_once = checks.integer("pages_at_once", pages_at_once, 1, 4096)

    def read(
        self,
        document: ImageSource,
        pages: PagesInput = None,
        *,
        text_layer: TextLayer = "auto",
        password: str | None = None,
        pictures: bool = False,
    ) -> Document:
        """Reads a PDF or an image from a path, bytes or a PIL image. `pages` is like "1-3,7".

        `text_layer` says whether a PDF's own text is used: where it can be trusted (`auto`),
        `never`, or with no model at all (`only`). `pictures` gives each picture block its `image`,
        as a data URI.
        """
        return run_blocking(
            self.read_async(
                document, pages, text_layer=text_layer, password=password, pictures=pictures
            )
        )

    __call__ = read

    async def read_async(
        self,
        document: ImageSource,
        pages: PagesInput = None,
        on_page: Callable[[Page], object] = id,
        *,
        on_picture: OnPicture | None = None,
        on_open: Callable[[Document, list[int]], object] | None = None,
        text_layer: TextLayer = "auto",
        password: str | None = None,
        pictures: bool = False,
    ) -> Document:
        """As `read`. `on_page` is called with each page as it is finished.

        `on_picture` is then awaited with the page and its upright picture, or with None in its
        place if the page did not render. `on_open` is called before any page is read, with the
        document as yet without pages, and the numbers of those that will be.
        """
        ranges = PageRanges(pages)
        options = ReadOptions.of(text_layer, password)
        source, path, digest = await asyncio.to_thread(_identify, document, options.password)
        wants_pictures = pictures or on_picture is not None
        done: dict[int, Page] = {}
        with span("ocr"):
            async with self._page_maker(options) as maker:
                count = await maker.renderer.count(source)
                numbers = ranges.within(count, source.name)
                if on_open:
                    opened = Document(source=path, sha256=digest, page_count=count, pages=[])
                    on_open(opened, list(numbers))

                async def read_page(number: int) -> None:
                    page, picture = await maker.make(source, number, with_picture=wants_pictures)
                    if pictures and picture:
                        await asyncio.to_thread(embed_pictures, page, picture)
                    done[number] = page
                    on_page(page)
                    if on_picture:
                        await on_picture(page, picture)

                await for_each(numbers, read_page, self._window(maker))
        return Document(
            source=path, sha256=digest, page_count=count, pages=[done[n] for n in numbers]
        )

    def convert(
        self,
        inputs: PathInput | Iterable[PathInput],
        output: PathInput,
        *,
        pages: PagesInput = None,
        boxes: bool = False,
        on_progress: Callable[[Progress], object] | None = None,
        text_layer: TextLayer = "auto",
        password: str | None = None,
        pictures: bool = False,
        keep_headers: bool = False,
    ) -> list[Outcome]:
        """Writes NAME.md and NAME.json in `output` for each file, and each file in a folder.

        Pages that an earlier call has finished are not read again. A file that cannot be read has
        its error in its outcome. `boxes` also draws each page's blocks, into NAME.boxes/.
        `pictures` saves the pages' pictures in NAME.pictures/, and links them. `keep_headers`
        leaves running headers, footers and page numbers in the Markdown.
        """
        given = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        paths = [expand_home(path) for path in given]
        folder = expand_home(output)
        ranges = PageRanges(pages)
        options = ReadOptions.of(text_layer, password)
        outputs = OutputOptions(boxes, pictures, keep_headers)
        identity = model_identity(self._client)

        async def work() -> list[Outcome]:
            with span("ocr"):
                async with self._page_maker(options) as maker:
                    conversion = Conversion(maker, identity, folder, outputs, on_progress or id)
                    return await conversion.convert(paths, ranges, self._window(maker))

        return run_blocking(work())

    def _window(self, maker: PageMaker) -> int | Gate:
        return maker.runner.target.window if self._follow_target else self._pages_at_once

    @contextlib.asynccontextmanager
    async def _page_maker(self, options: ReadOptions) -> AsyncIterator[PageMaker]:
        with Renderer(self._limits) as renderer:
            async with open_runner(self._client, waits_out_outages=True) as runner:
                yield PageMaker(renderer, LazyRunner(runner, self._choose_profile), options)


class OcrWithLateProfile(Ocr):
    """An `Ocr` whose client's profile is a stand-in, until a page needs the model.

    `choose_profile` is then called, once and in a thread. It may download and load the model.
    """

    def __init__(
        self, client: Client, choose_profile: Callable[[], Profile], **arguments: Any
    ) -> None:
        super().__init__(client, **arguments)
        self._choose_profile = functools.cache(choose_profile)


def _as_tiff(image: Image.Image) -> bytes:
    """A file with every page of a TIFF image, or with the one frame of any other."""
    frames = ImageSequence.Iterator(image) if image.format == "TIFF" else [image]
    first, *rest = map(to_rgb, frames)
    file = io.BytesIO()
    first.save(file, "TIFF", save_all=True, append_images=rest)
    return file.getvalue()


def _identify(document: ImageSource, password: str | None) -> tuple[Source, str | None, str]:
    """The source, its path and its hash."""
    if isinstance(document, str | os.PathLike):
        path = expand_home(document)
        return Source.of(path, password), printable(path.absolute()), file_digest(path)
    if isinstance(document, Image.Image):
        document = _as_tiff(document)
    if not isinstance(document, bytes | bytearray):
        raise InvalidRequestError("document must be a path, bytes or a PIL image", param="document")
    source = Source("the document", data=bytes(document), password=password)
    return source, None, hashlib.sha256(document).hexdigest()
