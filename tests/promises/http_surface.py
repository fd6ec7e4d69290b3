"""The surface of the server, read from a running one: routes, request fields and metrics."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.promises.surface import REQUIRED, add

PAGES = ("/", "/docs", "/openapi.json")  # The OpenAPI document does not list these.


def http_surface(server):
    surface = {}
    document = server.get("/openapi.json")
    schemas = document["components"]["schemas"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            key = f"{method.upper()} {re.sub(r'{.*?}', '{}', path)}"
            add(surface, key, "route")
            if operation["security"] == []:
                add(surface, key, "needs no key")
            for media_type in operation["responses"]["200"]["content"]:
                add(surface, key, f"gives {media_type}")
            body = operation.get("requestBody", {}).get("content", {})
            if "application/json" in body:
                add_schema(surface, key, body["application/json"]["schema"], schemas)
    for path in PAGES:
        if server.http.get(path).status_code == 200:
            add(surface, f"GET {path}", "route")
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        if family.name.startswith("inferry_") and not family.name.endswith("_created"):
            labels = {label for sample in family.samples for label in sample.labels}
            add(surface, f"metric {family.name}", family.type)
            add(surface, f"metric {family.name}", *(f"label {label}" for label in sorted(labels)))
    return surface


def add_schema(surface, key, schema, schemas):
    """Fields go by their path in the body, since the names of the schemas are private."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name in schemas:  # A schema that holds itself is listed once.
            others = {other: each for other, each in schemas.items() if other != name}
            add_schema(surface, key, schemas[name], others)
        return
    for variant in schema.get("anyOf", []):
        add_schema(surface, key, variant, schemas)
    if "type" in schema:
        add(surface, key, f"takes {schema['type']}")
    for value in schema.get("enum", []):
        add(surface, key, f"may be {json.dumps(value)}")
    if "default" in schema and not isinstance(schema["default"], dict):
        add(surface, key, f"default {json.dumps(schema['default'])}")
    if isinstance(schema.get("items"), dict):
        add_schema(surface, f"{key}[]", schema["items"], schemas)
    add_fields(surface, key, schema, schemas)


def add_fields(surface, key, schema, schemas):
    fields = schema.get("properties", {})
    tags = fields.get("type", {}).get("enum", [])
    if len(tags) == 1:  # A variant of a tagged union, whose fields are its own.
        key = f"{key} type={tags[0]}"
        add(surface, key)
    for name, field in fields.items():
        add(surface, f"{key} {name}")
        if name in schema.get("required", []):
            add(surface, f"{key} {name}", REQUIRED)
        add_schema(surface, f"{key} {name}", field, schemas)
