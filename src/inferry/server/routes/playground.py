"""The playground's own routes. /docs does not list them, and all but `/` may change at any time.

Its files hold nothing of this server's, so they need no key.
"""

import asyncio
import logging
from importlib import resources

from starlette.responses import Response

from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.documents.markdown import render
from inferry.documents.records import Page
from inferry.documents.running import without_running_text
from inferry.protocols.base import Route
from inferry.protocols.errors import HttpError
from inferry.protocols.fields import Body
from inferry.protocols.openai.routes.models import list_models
from inferry.protocols.responses import json_response
from inferry.server.call import HttpCall

DEEPEST_LEVEL = 100

_FOLDER = resources.files("inferry.server") / "playground"
# The types are spelled out, since a host's own table may not know them.
_MEDIA_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
ASSETS = {
    file.name: media_type
    for file in _FOLDER.iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With the next, no string can be parsed as HTML.
    "trusted-types 'none'",
)
PAGE_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class MarkdownBody(Body):
    text: str
    notes: bool = False


class PagesBody(Body):
    pages: list[Page]
    keep_headers: bool = False


def _file(name: str, media_type: str) -> Response:
    data = (_FOLDER / name).read_bytes()
    return Response(data, headers=PAGE_HEADERS, media_type=media_type)


async def page(call: HttpCall) -> Response:
    return _file("index.html", "text/html")


async def asset(call: HttpCall) -> Response:
    name = call.path_params["name"]
    if name not in ASSETS:
        raise HttpError(404, "route_not_found", f"the playground has no file {name[:200]!r}")
    return _file(name, ASSETS[name])


async def parse_markdown(call: HttpCall) -> Response:
    from inferry.server import markdown  # Slow to import.

    body = await call.read(MarkdownBody)
    call.reservation.grow(markdown.WORKING_BYTES, "parsing Markdown")
    tree = await asyncio.to_thread(markdown.render, body.text, notes=body.notes)
    return json_response(tree)


def _check_blocks(pages: list[Page]) -> None:
    """Refuses what no reading gives, and would be costly or impossible to write."""
    for page in pages:
        for block in page.blocks:
            checks.integer("a block's level", block.level or 0, 0, DEEPEST_LEVEL)
            if block.table and len({len(row) for row in block.table.rows}) != 1:
                raise InvalidRequestError("a table's rows must all have one length", param="pages")


async def write_markdown(call: HttpCall) -> Response:
    """The Markdown of pages that `/v1/ocr` has read, perhaps in several requests."""
    body = await call.read(PagesBody)

    def reply() -> Response:
        _check_blocks(body.pages)
        pages = body.pages if body.keep_headers else without_running_text(body.pages)
        each_page = [render([page], keep_headers=True) for page in pages]
        return json_response({"whole": render(pages, keep_headers=True), "pages": each_page})

    return await asyncio.to_thread(reply)


async def models(call: HttpCall) -> Response:
    """As `/v1/models`. The page asks every few seconds, which must not fill the log."""
    call.log_level = logging.DEBUG
    return await list_models(call)


ROUTES = [
    Route("GET", "/", page, public=True),
    Route("GET", "/playground/models", models),
    Route("GET", "/playground/{name}", asset, public=True),
    Route("POST", "/playground/markdown", parse_markdown, MarkdownBody),
    Route("POST", "/playground/pages", write_markdown, PagesBody),
]
