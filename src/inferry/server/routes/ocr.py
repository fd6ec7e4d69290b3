"""A document to Markdown and blocks, in one reply or as a stream of pages."""

import asyncio
import base64
import io
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal

import msgspec
from PIL import Image
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from inferry.api.ocr import ocr_of
from inferry.api.text import TextModel
from inferry.core.errors import InferryError
from inferry.core.reports import failure_of
from inferry.documents.document import Document
from inferry.documents.records import Page
from inferry.protocols.base import Route, StreamWriter
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json
from inferry.protocols.openai.bodies import ModelBody
from inferry.protocols.responses import UNBUFFERED, Stream, json_response
from inferry.protocols.server_events import EVENT_STREAM, data_event
from inferry.protocols.translation import read_data_uri
from inferry.server.call import HttpCall
from inferry.service.job_state import JobState

WORKING_BYTES = 256 * 2**20  # The renderer's process, and the pages in flight.
PAGE_IMAGE_SIDE = 1600  # A letter page at 144 dpi fits.
REPLY_BYTES_PER_BYTE = 3  # A data URI as text, within the JSON, and in the socket's buffer.

OnPage = Callable[[Page, str | None], Awaitable[None]]  # A page, and its picture if that was asked.


class OcrBody(ModelBody, kw_only=True):
    document: str
    pages: str | list[int] | int | None = None
    profile: Literal["doctags", "plain", "surya", "two-pass"] | None = None
    max_tokens: int | None = None
    text_layer: Literal["auto", "never", "only"] = "auto"
    password: str | None = None
    keep_headers: bool = False
    pictures: bool = False
    page_images: bool = False
    stream: bool = False


def _page_image(picture: Image.Image) -> str:
    picture.thumbnail((PAGE_IMAGE_SIDE, PAGE_IMAGE_SIDE), Image.Resampling.LANCZOS)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


class _Reading:
    """One request's document, which is read as the call's one job."""

    def __init__(self, call: HttpCall, body: OcrBody, data: bytes, model: str) -> None:
        self.call = call
        self.body = body
        self.model = model
        self._data = data

    async def run(
        self, on_page: OnPage, on_open: Callable[[Document, list[int]], None] | None = None
    ) -> Document:
        """`on_open` gets the document with no pages, and the numbers of those that will come."""
        call, body = self.call, self.body

        async def work(job: JobState) -> Document:
            def opened(document: Document, numbers: list[int]) -> None:
                job.parts_done, job.parts = 0, len(numbers)
                if on_open:
                    on_open(document, numbers)

            async def finished(page: Page, picture: Image.Image | None) -> None:
                self.reserve(*(block.image for block in page.blocks))
                image = None
                if body.page_images and picture:
                    image = await asyncio.to_thread(_page_image, picture)
                job.parts_done = (job.parts_done or 0) + 1
                await on_page(page, image)

            model = TextModel(call.supervisor, self.model)
            settings = {"max_tokens": body.max_tokens}
            reader = ocr_of(model, call.supervisor.limits, body.profile, settings)
            return await reader.read_async(
                self._data,
                body.pages,
                on_open=opened,
                on_picture=finished,
                text_layer=body.text_layer,
                password=body.password,
                pictures=body.pictures,
            )

        return await call.run_composite(self.model, work, "ocr")

    def reserve(self, *images: str | None) -> None:
        """Counts pictures that stay in memory until the reply has been sent."""
        size = sum(len(image) for image in images if image)
        self.call.reservation.grow(REPLY_BYTES_PER_BYTE * size, "the pages' pictures")

    async def markdown(self, document: Document) -> str:
        return await asyncio.to_thread(document.to_markdown, keep_headers=self.body.keep_headers)


async def _whole_reply(reading: _Reading) -> Response:
    images: dict[int, str | None] = {}

    async def keep_image(page: Page, image: str | None) -> None:
        reading.reserve(image)
        images[page.number] = image

    document = await reading.run(keep_image)
    fields = msgspec.structs.asdict(document)
    if reading.body.page_images:
        fields["page_images"] = [images[page.number] for page in document.pages]
    reply = {"model": reading.model, "markdown": await reading.markdown(document)} | fields
    return await asyncio.to_thread(json_response, reply)


class _PageStream:
    """A reading as server-sent events: `document`, a `page` for each page, and `done`.

    The queue holds one event, so a client that reads slowly holds up the pages, and their pictures
    do not pile up in memory.
    """

    _opened: Document  # With no pages.

    def __init__(self, reading: _Reading) -> None:
        self._reading = reading
        self._events: asyncio.Queue[Json | Exception] = asyncio.Queue(1)

    async def respond(self) -> Response:
        """A document that does not open is refused with a status, as it is without a stream."""
        self._reading.call.start_task(self._read())
        first = await self._events.get()
        if isinstance(first, Exception):
            raise first
        return Stream(self._write(first), EVENT_STREAM, UNBUFFERED)

    async def _read(self) -> None:
        try:
            document = await self._reading.run(self._send_page, self._send_opening)
            markdown = await self._reading.markdown(document)
        except Exception as error:
            await self._events.put(error)
        else:
            await self._events.put({"type": "done", "markdown": markdown})

    def _send_opening(self, document: Document, numbers: list[int]) -> None:
        self._opened = document
        fields = msgspec.structs.asdict(document)
        del fields["pages"]
        opening = {"type": "document", "model": self._reading.model, "page_numbers": numbers}
        self._events.put_nowait(opening | fields)

    async def _send_page(self, page: Page, image: str | None) -> None:
        alone = msgspec.structs.replace(self._opened, pages=[page])
        event = {"type": "page", "page": page, "markdown": await self._reading.markdown(alone)}
        if self._reading.body.page_images:
            event["page_image"] = image
        await self._events.put(event)

    async def _write(self, opening: Json) -> AsyncIterator[bytes]:
        yield data_event(opening)
        while True:
            try:
                async with asyncio.timeout(StreamWriter.keep_alive_seconds):
                    event = await self._events.get()
            except TimeoutError:
                yield b": keep-alive\n\n"
                continue
            if isinstance(event, Exception):
                yield data_event(self._error_body(event))
                break
            yield await asyncio.to_thread(data_event, event)
            if event["type"] == "done":
                break
        yield b"data: [DONE]\n\n"

    def _error_body(self, error: Exception) -> Json:
        """The status has been sent, so an error can only be an event."""
        if isinstance(error, ClientDisconnect):
            raise error
        known = error if isinstance(error, InferryError) else failure_of(error).exception()
        return self._reading.call.protocol.error_body(ErrorDetails.of(known))


async def ocr(call: HttpCall) -> Response:
    """Reads a PDF or an image, given as a data URI, into `markdown` and `pages` of blocks.

    `page_images` adds an upright picture of each page, as a data URI. `stream` sends each page as
    a server-sent event as soon as it has been read.
    """
    body = await call.read(OcrBody)
    data = await call.compute(lambda: read_data_uri("document", body.document))
    purpose = None if body.text_layer == "only" else "ocr"  # The layer alone needs no model.
    reading = _Reading(call, body, data, await call.choose(body.model, purpose))
    call.reservation.grow(WORKING_BYTES, "reading a document")
    if body.stream:
        return await _PageStream(reading).respond()
    return await _whole_reply(reading)


ROUTES = [Route("POST", "/v1/ocr", ocr, OcrBody, produces=("application/json", EVENT_STREAM))]
