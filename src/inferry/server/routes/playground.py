"""The playground's files. They hold nothing of this server's, so they need no key."""

from importlib import resources

from starlette.responses import Response

from inferry.protocols.openai.errors import HttpError
from inferry.server.call import Call
from inferry.server.endpoint import Endpoint

_SHARED = ("main", "api", "boxes", "dom", "files", "markdown", "models", "work")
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


def _file(name: str, media_type: str) -> Response:
    data = (resources.files("inferry.server") / "playground" / name).read_bytes()
    return Response(data, headers=PAGE_HEADERS, media_type=media_type)


async def page(call: Call) -> Response:
    return _file("index.html", "text/html")


async def asset(call: Call) -> Response:
    name = call.request.path_params["name"]
    if name not in ASSETS:
        raise HttpError(404, "route_not_found", f"the playground has no file {name[:200]!r}")
    return _file(name, ASSETS[name])


ENDPOINTS = [
    Endpoint("GET", "/", page, public=True),
    Endpoint("GET", "/playground/{name}", asset, public=True),
]
