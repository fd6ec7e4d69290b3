"""The playground's own routes. /docs does not list them, and all but `/` may change at any time.

Its files hold nothing of this server's, so they need no key.
"""

import asyncio
from importlib import resources

from starlette.responses import Response

from inferry.protocols.base import Route
from inferry.protocols.errors import HttpError
from inferry.protocols.fields import Body
from inferry.protocols.responses import json_response
from inferry.server.call import HttpCall

_SHARED = ("main", "api", "boxes", "dom", "files", "jobs", "markdown", "models")
_TABS = ("chat", "tokens", "documents", "pipelines", "tasks", "outputs", "images", "status")
# The types are spelled out, since a host's own table may not know them.
ASSETS = {f"{name}.js": "text/javascript" for name in _SHARED + _TABS} | {
    "style.css": "text/css",
    "icon.svg": "image/svg+xml",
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


def _file(name: str, media_type: str) -> Response:
    data = (resources.files("inferry.server") / "playground" / name).read_bytes()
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


ROUTES = [
    Route("GET", "/", page, public=True),
    Route("GET", "/playground/{name}", asset, public=True),
    Route("POST", "/playground/markdown", parse_markdown, MarkdownBody),
]
