"""Inputs that clients and models really produce, through Anthropic's and Ollama's routes."""

import json
from typing import Annotated, Literal

import pydantic
import pytest

from tests.server.protocols.wire import (
    IGNORED,
    SCHEMA,
    WEATHER,
    assistant,
)
from tests.support import HELLO, PROSE
from tests.support.scripted_model import call


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    name: str


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "script"),
    [
        (SCHEMA, '{"city": "caf\\u00e9"}'),
        (
            object_of(["b"], a=TEXT, b=TEXT) | {"additionalProperties": False},
            '{"b": "1", "a": "2"}',
        ),
        ({"type": "object", "propertyNames": TEXT}, '{"a": 1}'),
        (object_of(["a"], a=TEXT | {"format": "colour"}), '{"a": "red"}'),
        (Home.model_json_schema(), '{"pet": {"kind": "dog", "name": "Rex"}}'),
    ],
)
def test_a_schema_lets_the_model_write_what_fits(server, model, asker, schema, script):
    model.will_say(script)
    assert json.loads(asker.ask(server, schema=schema)[0]) == json.loads(script)


def test_a_schema_goes_on_from_a_begun_reply(server, model, asker):
    schema = object_of(["size"], size={"enum": ["large", "small"]}) | {
        "additionalProperties": False
    }
    begun = '{"size": "la'
    model.will_say('rge"}')
    text, _, _ = asker.ask(server, messages=[*HELLO, assistant(begun)], schema=schema)
    assert json.loads(begun + text) == {"size": "large"}


def test_minus_one_is_no_limit(server, model, asker):
    assert asker.ask(server, max_tokens=-1) == ("Hello!", [], False)


def test_a_special_tokens_text_stops_the_reply(server, model, asker):
    model.will_say("One<|fim_prefix|>Two")
    assert asker.ask(server, stop=["<|fim_prefix|>"])[0] == "One"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [3, 40])
def test_a_call_that_is_cut_leaves_no_markup(server, model, asker, stream, max_tokens):
    model.will_say(call("weather", city=PROSE[:500]))
    assert asker.ask(server, tools=[WEATHER], max_tokens=max_tokens, stream=stream) == (
        "",
        [],
        True,
    )


@pytest.mark.parametrize(
    "odd", [{"$ref": "#/$defs/gone"}, TEXT | {"pattern": "^(?!x).*$"}, {"type": "colour"}]
)
def test_a_tools_odd_part_is_left_free_and_named(server, model, asker, odd):
    model.will_say(call("paint", shade="red"))
    tool = {"name": "paint", "parameters": object_of(["shade"], shade=odd)}
    tools = [tool, WEATHER | {"strict": True}]  # A strict one brings in the grammar.
    assert asker.ask(server, tools=tools)[1] == [{"shade": "red"}]
    assert "paint" in server.post(asker.path, **asker.body(tools=tools)).headers[IGNORED]


def test_a_strict_tool_that_cannot_be_enforced_is_named(server, asker):
    shade = TEXT | {"pattern": "^(?!x).*$"}
    tool = {"name": "paint", "strict": True, "parameters": object_of(["shade"], shade=shade)}
    response = server.post(asker.path, **asker.body(tools=[tool]))
    assert response.status_code == 400
    assert all(word in asker.error(response.json()) for word in ("paint", "shade", "pattern"))


def test_leading_system_messages_are_joined_for_a_template_that_takes_one(own_logits_server, asker):
    systems = [{"role": "system", "content": words} for words in ("One.", "Two.", "Three.")]
    body = asker.body(messages=[*systems, *HELLO], max_tokens=1) | {"system": "Zero."}
    assert own_logits_server.post(asker.path, **body).status_code == 200


def test_a_model_that_cannot_think_takes_thinking_as_a_hint(server, model, asker):
    hints = {"think": "high", "thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
    body = asker.body() | hints | {"model": "seeing", "stream": False}
    assert "Hello!" in server.post(asker.path, **body).text
