"""Text to image, and the pictures that URLs name."""

import asyncio
import base64

from starlette.responses import Response

from inferry.protocols.base import Route
from inferry.protocols.errors import HttpError
from inferry.protocols.fields import Json
from inferry.protocols.openai.bodies import ImageBody
from inferry.protocols.openai.images import body_request, image_reply
from inferry.protocols.responses import json_response
from inferry.server.call import HttpCall

FILES = "/v1/images/files"
REPLY_BYTES_PER_BYTE = 4  # Base64, as bytes, as text and within the JSON.


async def generate(call: HttpCall) -> Response:
    """OpenAI's, with `seed`, `steps`, `guidance`, `negative_prompt` and `loras` too."""
    body = await call.read(ImageBody)
    request = body_request(body)
    if body.response_format == "url":
        await asyncio.to_thread(call.gallery.prepare)
    job = await call.submit(body.model, request, "img")
    await call.wait(job)
    pictures = job.output.pictures
    pngs = [picture.png for picture in pictures]
    urls = []
    if body.response_format == "url":
        urls = [_url_of(call, name) for name in await call.gallery.keep(pngs)]
    else:
        call.reservation.grow(REPLY_BYTES_PER_BYTE * sum(map(len, pngs)), "the reply")

    def reply() -> Response:
        if urls:
            contents: list[Json] = [{"url": url} for url in urls]
        else:
            contents = [{"b64_json": base64.b64encode(png).decode()} for png in pngs]
        data = list(zip(pictures, contents, strict=True))
        return json_response(image_reply(job.id, job.model, job.created, data))

    return await asyncio.to_thread(reply)


def _url_of(call: HttpCall, name: str) -> str:
    behind_tls = call.request.headers.get("x-forwarded-proto", "").lower() == "https"
    scheme = "https" if behind_tls else "http"
    return f"{scheme}://{call.request.url.netloc}{FILES}/{name}"


async def fetch(call: HttpCall) -> Response:
    """A generated picture. Its name cannot be guessed, so it needs no key."""
    png = await asyncio.to_thread(call.gallery.read, call.path_params["name"])
    call.request.scope["path"] = FILES  # The log must not give the name away.
    if png is None:
        raise HttpError(404, "image_not_found", "there is no such picture, or it has expired")
    call.reservation.grow(len(png), "the picture")
    return Response(png, media_type="image/png", headers={"Cache-Control": "private"})


ROUTES = [
    Route("POST", "/v1/images/generations", generate, ImageBody),
    Route("GET", f"{FILES}/{{name}}", fetch, public=True, produces=("image/png",)),
]
