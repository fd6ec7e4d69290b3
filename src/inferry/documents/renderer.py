"""Pages as pictures, from a process of their own: PDFium is not thread-safe, and can hang."""

import asyncio
import contextlib
import subprocess
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from PIL import Image

from inferry.core.errors import Failure, InvalidRequestError
from inferry.core.limits import Limits
from inferry.documents.layer.records import PageLayer
from inferry.system import process
from inferry.system.channel import Channel
from inferry.system.files import printable
from inferry.system.spans import span


class Source(msgspec.Struct, frozen=True):
    """A document to render: either a file's path, or its bytes."""

    name: str  # For errors.
    path: bytes | None = None  # As the file system spells it.
    data: bytes | None = None
    password: str | None = None  # Of an encrypted PDF.

    @classmethod
    def of(cls, path: Path, password: str | None = None) -> "Source":
        return cls(printable(path), bytes(path.absolute()), password=password)

    def __repr__(self) -> str:
        return f"Source({self.name!r})"  # With no password, for logs and tracebacks.


class RenderRequest(msgspec.Struct, frozen=True):
    """Asks the renderer's process for a page's `Rendering` or `PageLayer`, or for their number."""

    source: Source | None  # None is the same as last time.
    limits: Limits
    page: int | None = None  # From 1. None counts the pages.
    dpi: float = 0
    max_pixels: int = 0
    # Asks for the text layer in place of pixels: what the page shows, or the best that it has.
    layer: Literal["visible", "any"] | None = None


class Rendering(msgspec.Struct, frozen=True, tag=True):
    """A page as 8-bit RGB pixels."""

    pixels: bytes
    size: tuple[int, int]
    width: float  # The page's own.
    height: float
    unit: Literal["pixel", "point"]

    def picture(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, self.pixels)


class Refusal(msgspec.Struct, frozen=True, tag=True):
    """The answer for a document or a page that cannot be rendered."""

    failure: Failure


class Renderer:
    """Renders one page at a time, in a child process that it starts on first use.

    A process that crashes or passes `render_seconds` costs one page, and is replaced.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lock = asyncio.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._source: Source | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    async def count(self, source: Source) -> int:
        """The document's number of pages."""
        return int(await self._ask(RenderRequest(source, self._limits), source.name))

    async def render(self, source: Source, page: int, dpi: float, max_pixels: int) -> Rendering:
        request = RenderRequest(source, self._limits, page, dpi, max_pixels)
        result: Rendering = await self._ask(request, f"page {page} of {source.name}")
        return result

    async def text_layer(self, source: Source, page: int, use_hidden: bool) -> PageLayer:
        """An image's is that of a scan, with no size."""
        request = RenderRequest(
            source, self._limits, page, layer="any" if use_hidden else "visible"
        )
        layer: PageLayer = await self._ask(request, f"page {page} of {source.name}")
        return layer

    async def _ask(self, request: RenderRequest, what: str) -> Any:
        """`what` is the name that errors give the document or the page."""
        async with self._lock:
            child = self._child or self._start()
            if request.source is self._source:  # The process has it open already.
                request = msgspec.structs.replace(request, source=None)
            else:
                self._source = request.source
            try:
                with span("render"):
                    async with asyncio.timeout(self._limits.render_seconds):
                        answer = await asyncio.to_thread(self._exchange, request)
            except BaseException as error:
                self._stop()  # Its answer would be taken for the next one's.
                if isinstance(error, TimeoutError):
                    limit = self._limits.describe("render_seconds")
                    raise InvalidRequestError(f"{what} does not render in time: {limit}") from None
                raise
            if answer is None:
                self._stop()
                raise InvalidRequestError(
                    f"{what} crashed the renderer, which {process.describe_exit(child.wait())}"
                )
        if isinstance(answer, Refusal):
            self._source = None
            raise answer.failure.exception()
        return answer

    def _exchange(self, request: RenderRequest) -> object:
        """Sends a request, and waits for its answer. None means that the process has gone."""
        channel, answers = self._channel, self._answers
        with contextlib.suppress(OSError):
            channel.send(request)
            return next(answers, None)
        return None

    def _start(self) -> subprocess.Popen[bytes]:
        child, connection = process.start_child("inferry.documents.rasterizer")
        self._child = child
        self._channel = Channel(connection)
        self._answers = self._channel.receive(int | Rendering | PageLayer | Refusal)
        return child

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            self._source = None
            child.kill()
            child.wait()
            self._channel.close()
