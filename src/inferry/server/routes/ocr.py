"""A document to Markdown and blocks."""

import asyncio
import base64
import io

import msgspec
from PIL import Image
from starlette.responses import Response

from inferry.api.ocr import ocr_of
from inferry.api.text import TextModel
from inferry.documents.records import Page
from inferry.protocols.base import Route
from inferry.protocols.openai.bodies import OcrBody
from inferry.protocols.responses import json_response
from inferry.protocols.translation import read_data_uri
from inferry.server.call import HttpCall

WORKING_BYTES = 256 * 2**20  # The renderer's process, and the pages in flight.
PAGE_IMAGE_SIDE = 1600  # A letter page at 144 dpi fits.
REPLY_BYTES_PER_BYTE = 3  # A data URI as text, within the JSON, and in the socket's buffer.


def _page_image(picture: Image.Image) -> str:
    picture.thumbnail((PAGE_IMAGE_SIDE, PAGE_IMAGE_SIDE), Image.Resampling.LANCZOS)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


async def ocr(call: HttpCall) -> Response:
    """Reads a PDF or an image, given as a data URI, into `markdown` and `pages` of blocks.

    `page_images` adds an upright picture of each page, as a data URI.
    """
    body = await call.read(OcrBody)
    data = await call.compute(lambda: read_data_uri("document", body.document))
    model = TextModel(call.supervisor, await call.choose(body.model, "vision"))
    call.reservation.grow(WORKING_BYTES, "reading a document")
    images: dict[int, str] = {}

    async def keep_image(page: Page, picture: Image.Image | None) -> None:
        if body.page_images and picture:
            image = await asyncio.to_thread(_page_image, picture)
            call.reservation.grow(REPLY_BYTES_PER_BYTE * len(image), "the pages' pictures")
            images[page.number] = image

    async def work() -> Response:
        settings = {"max_tokens": body.max_tokens}
        reader = await asyncio.to_thread(
            ocr_of, model, call.supervisor.limits, body.profile, settings
        )
        document = await reader.read_async(data, body.pages, on_picture=keep_image)
        fields = msgspec.structs.asdict(document)
        if body.page_images:
            fields["page_images"] = [images.get(page.number) for page in document.pages]
        return json_response({"model": model.name, "markdown": document.markdown} | fields)

    return await call.run_composite(model.name, work, "ocr")


ROUTES = [Route("POST", "/v1/ocr", ocr, OcrBody)]
