"""Validates replies against OpenAI's published specification, where a copy is at hand.

OPENAI_OPENAPI names the JSON form of github.com/openai/openai-openapi. Without it, a file
`openai-openapi.json` is looked for in a `data` folder of the checkout's neighbours.
"""

import functools
import json
import os
from pathlib import Path

import jsonschema
import pytest


def _nullable(node):
    """The document mixes OpenAPI 3.0's `nullable` into 3.1."""
    if isinstance(node, list):
        return list(map(_nullable, node))
    if not isinstance(node, dict):
        return node
    converted = {key: _nullable(value) for key, value in node.items()}
    return {"anyOf": [converted, {"type": "null"}]} if node.get("nullable") is True else converted


@functools.cache
def _components():
    nearby = Path(__file__).resolve().parents[3].glob("*/data/openai-openapi.json")
    path = os.environ.get("OPENAI_OPENAPI") or next(nearby, None)
    if path is None:
        pytest.skip("OPENAI_OPENAPI does not name a copy of OpenAI's specification")
    components = json.loads(Path(path).read_text())["components"]
    # It forbids two nulls that OpenAI itself sends: a chunk's finish reason, and an echo's first.
    choice = components["schemas"]["CreateCompletionResponse"]["properties"]["choices"]["items"]
    choice["properties"]["finish_reason"]["nullable"] = True
    for name in ("token_logprobs", "top_logprobs"):
        choice["properties"]["logprobs"]["anyOf"][0]["properties"][name]["items"]["nullable"] = True
    return _nullable(components)


def validate(value, name):
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components()}
    jsonschema.Draft202012Validator(schema).validate(value)
