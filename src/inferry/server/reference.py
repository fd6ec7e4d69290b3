"""The OpenAPI document, and a page that shows it with no script and no outside request."""

import inspect
import re
from html import escape

import msgspec
from starlette.responses import HTMLResponse, Response

from inferry import __version__
from inferry.protocols.base import BEARER, KeyHeader, Route
from inferry.protocols.fields import Json
from inferry.protocols.registry import protocol_at
from inferry.protocols.responses import json_response
from inferry.server.call import HttpCall
from inferry.server.routes.playground import PAGE_HEADERS

_TEXT = {"type": "string"}
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Inferry API</title>
<meta name="viewport" content="width=device-width"><link rel="icon" href="playground/icon.svg">
<link rel="stylesheet" href="playground/style.css"><article class="reference prose">
<h1>Inferry API</h1><p>Try it in the <a href="./">playground</a>.
As OpenAPI: <a href="openapi.json">openapi.json</a></p>
<h2>Routes</h2>{routes}<h2>Types</h2>{types}</article></html>"""


def _document(routes: list[Route[HttpCall]]) -> Json:
    body_types = [route.body for route in routes if route.body]
    references, schemas = msgspec.json.schema_components(
        body_types, ref_template="#/components/schemas/{name}"
    )
    body_references = dict(zip(body_types, references, strict=True))
    paths: Json = {}
    security_schemes: Json = {}
    for route in routes:
        protocol = protocol_at(route.path)
        key_schemes = dict(map(_security_scheme, protocol.key_headers))
        security_schemes |= key_schemes
        # The empty alternative is for a server that has no key.
        security: list[Json] = [*({name: []} for name in key_schemes), {}]
        path = route.path.replace(":path}", "}")
        operation: Json = {
            "description": inspect.getdoc(route.handler) or "",
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": _TEXT}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "security": [] if route.public else security,
            "responses": {
                "200": {"description": "Done", "content": {kind: {} for kind in route.produces}},
                "default": {
                    "description": "An error",
                    "content": {"application/json": {"schema": protocol.error_schema()}},
                },
            },
        }
        if route.body:
            operation["requestBody"] = {
                "content": {"application/json": {"schema": body_references[route.body]}}
            }
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Inferry", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": security_schemes},
    }


def _security_scheme(key_header: KeyHeader) -> tuple[str, Json]:
    """Its name in the document, and its description."""
    if key_header == BEARER:
        return "key", {"type": "http", "scheme": "bearer"}
    return key_header.name, {"type": "apiKey", "in": "header", "name": key_header.name}


def _type_of(schema: Json) -> str:
    """A schema in a few words of HTML."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f'<a href="#{name}">{name}</a>'
    if "anyOf" in schema:
        return " or ".join(_type_of(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema:
        return " or ".join(f"<code>{escape(str(value))}</code>" for value in schema["enum"])
    if "items" in schema:
        return f"list of ({_type_of(schema['items'])})"
    return str(schema.get("type", "any"))


def _page(document: Json) -> str:
    routes = types = ""
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            description = re.sub(r"`(.+?)`", r"<code>\1</code>", escape(operation["description"]))
            if body := operation.get("requestBody"):
                description += f" Body: {_type_of(body['content']['application/json']['schema'])}."
            routes += f"<h3><code>{method.upper()} {path}</code></h3><p>{description}</p>"
    for name, schema in document["components"]["schemas"].items():
        rows = ""
        for field, field_schema in schema["properties"].items():
            required = " (required)" if field in schema["required"] else ""
            rows += f"<tr><td><code>{field}</code>{required}<td>{_type_of(field_schema)}"
        types += f'<h3 id="{name}">{name}</h3><table>{rows}</table>'
    return _PAGE.format(routes=routes, types=types)


def reference_routes(routes: list[Route[HttpCall]]) -> list[Route[HttpCall]]:
    """/openapi.json and /docs. They say nothing of this server's models, so they need no key."""

    async def openapi(call: HttpCall) -> Response:
        return json_response(_document(routes))

    async def docs(call: HttpCall) -> Response:
        return HTMLResponse(_page(_document(routes)), headers=PAGE_HEADERS)

    return [
        Route("GET", "/openapi.json", openapi, public=True),
        Route("GET", "/docs", docs, public=True),
    ]
