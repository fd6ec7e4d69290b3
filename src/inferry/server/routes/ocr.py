"""A document to Markdown and blocks."""

import asyncio
import functools

import msgspec
from starlette.responses import Response

from inferry.api.session import ocr_of
from inferry.api.text import TextModel
from inferry.openai_api.bodies import OcrBody
from inferry.openai_api.messages import read_data_uri
from inferry.server.call import Call
from inferry.server.endpoint import Endpoint
from inferry.server.responses import json_response

WORKING_BYTES = 256 * 2**20  # The renderer's process, and the pages in flight.


async def ocr(call: Call) -> Response:
    """Reads a PDF or an image, given as a data URI, into `markdown` and `pages` of blocks."""
    body = await call.read(OcrBody)
    data = await call.compute(lambda: read_data_uri("document", body.document))
    model = TextModel(call.supervisor, await call.choose(body.model, "vision"))
    call.reservation.grow(WORKING_BYTES, "reading a document")
    make = functools.partial(ocr_of, model, body.profile, {"max_tokens": body.max_tokens})

    async def work() -> Response:
        reader = await asyncio.to_thread(make)
        document = await reader.read_async(data, body.pages)
        fields = msgspec.structs.asdict(document)
        return json_response({"model": model.name, "markdown": document.markdown} | fields)

    return await call.run_as_job(work(), "ocr")


ENDPOINTS = [Endpoint("POST", "/v1/ocr", ocr, OcrBody)]
