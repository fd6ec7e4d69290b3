"""The OpenAPI document, and a page that shows it with no script and no outside request."""

import inspect
import re
from html import escape

import msgspec
from starlette.responses import HTMLResponse, Response

from inferry import __version__
from inferry.protocols.openai.messages import Json
from inferry.server.call import Call
from inferry.server.endpoint import Endpoint
from inferry.server.responses import json_response
from inferry.server.routes.playground import PAGE_HEADERS

_TEXT = {"type": "string"}
_ERROR_FIELDS = {
    "message": _TEXT,
    "type": _TEXT,
    "code": _TEXT,
    "param": {"type": ["string", "null"]},
}
_ERROR = {
    "type": "object",
    "properties": {"error": {"type": "object", "properties": _ERROR_FIELDS}},
}
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Inferry API</title>
<meta name="viewport" content="width=device-width"><link rel="icon" href="playground/icon.svg">
<link rel="stylesheet" href="playground/style.css"><article class="reference prose">
<h1>Inferry API</h1><p>Try it in the <a href="./">playground</a>.
As OpenAPI: <a href="openapi.json">openapi.json</a></p>
<h2>Routes</h2>{routes}<h2>Types</h2>{types}</article></html>"""


def _document(endpoints: list[Endpoint]) -> Json:
    kinds = [endpoint.body for endpoint in endpoints if endpoint.body]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    bodies = dict(zip(kinds, references, strict=True))
    paths: Json = {}
    for endpoint in endpoints:
        path = endpoint.path.replace(":path}", "}")
        operation: Json = {
            "description": inspect.getdoc(endpoint.handler),
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": _TEXT}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "security": [] if endpoint.public else [{"key": []}, {}],
            "responses": {
                "200": {"description": "Done", "content": {kind: {} for kind in endpoint.produces}},
                "default": {
                    "description": "An error",
                    "content": {"application/json": {"schema": _ERROR}},
                },
            },
        }
        paths.setdefault(path, {})[endpoint.method.lower()] = operation
        if endpoint.body:
            operation["requestBody"] = {
                "content": {"application/json": {"schema": bodies[endpoint.body]}}
            }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Inferry", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _type_of(schema: Json) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f'<a href="#{name}">{name}</a>'
    if "anyOf" in schema:
        return " or ".join(_type_of(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema:
        return " or ".join(f"<code>{escape(value)}</code>" for value in schema["enum"])
    return (
        f"list of ({_type_of(schema['items'])})" if "items" in schema else schema.get("type", "any")
    )


def _page(document: Json) -> str:
    routes = types = ""
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            description = re.sub(r"`(.+?)`", r"<code>\1</code>", escape(operation["description"]))
            if body := operation.get("requestBody"):
                description += f" Body: {_type_of(body['content']['application/json']['schema'])}."
            routes += f"<h3><code>{method.upper()} {path}</code></h3><p>{description}</p>"
    for name, schema in document["components"]["schemas"].items():
        rows = "".join(
            f"<tr><td><code>{field}</code>{' (required)' * (field in schema['required'])}"
            f"<td>{_type_of(kind)}"
            for field, kind in schema["properties"].items()
        )
        types += f'<h3 id="{name}">{name}</h3><table>{rows}</table>'
    return _PAGE.format(routes=routes, types=types)


def reference_endpoints(endpoints: list[Endpoint]) -> list[Endpoint]:
    """They describe the product and not this server's models, so they need no key."""

    async def openapi(call: Call) -> Response:
        return json_response(_document(endpoints))

    async def docs(call: Call) -> Response:
        return HTMLResponse(_page(_document(endpoints)), headers=PAGE_HEADERS)

    return [
        Endpoint("GET", "/openapi.json", openapi, public=True),
        Endpoint("GET", "/docs", docs, public=True),
    ]
