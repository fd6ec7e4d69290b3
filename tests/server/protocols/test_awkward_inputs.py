"""Inputs that clients and models really produce, mostly on Anthropic's and Ollama's routes."""

import base64
import json
from typing import Annotated, Literal

import httpx
import pydantic
import pytest
from PIL import Image

from tests.server.protocols.wire import (
    IGNORED,
    MESSAGES,
    SCHEMA,
    WEATHER,
    assistant,
    user,
)
from tests.support import HELLO, PROSE, saved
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
    own = {"think"} if asker.path == "/api/chat" else {"thinking", "output_config.effort"}
    response = server.post(asker.path, **body)
    assert "Hello!" in response.text
    assert own <= set(response.headers[IGNORED].split(", "))
    thinker = server.post(asker.path, **body | {"model": "scripted"})
    assert own.isdisjoint(thinker.headers[IGNORED].split(", "))


@pytest.mark.parametrize(
    ("path", "body", "hint"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "store": True}, "store"),
        ("/v1/responses", {"input": "Hi", "truncation": "auto"}, "truncation"),
    ],
)
def test_what_changes_no_result_is_accepted_and_named(server, model, path, body, hint):
    response = server.post(path, **body)
    assert "Hello!" in response.text
    assert response.headers[IGNORED] == hint


def test_a_reply_may_keep_its_stop_string(server, model):
    model.will_say("<doclang>One</doclang>Two")
    body = {"messages": HELLO, "stop": ["</doclang>"], "include_stop_str_in_output": True}
    (choice,) = server.post("/v1/chat/completions", **body).json()["choices"]
    assert choice["message"]["content"] == "<doclang>One</doclang>"
    assert choice["stop_reason"] == "</doclang>"


def file_block(kind, data):
    return {"type": kind, "source": {"type": "base64", "data": base64.b64encode(data).decode()}}


IMAGE = file_block("image", saved(Image.new("RGB", (8, 8))))
PDF = file_block("document", b"%PDF-1.4")
READ_FILES = [
    *HELLO,
    assistant([{"type": "tool_use", "id": "a", "name": "read", "input": {}}]),
    user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE, PDF]}]),
]


def test_an_agent_goes_on_past_a_result_that_the_model_cannot_read(server, model):
    body = {"model": "scripted", "messages": READ_FILES}
    response = server.post(MESSAGES, **body)
    assert response.json()["content"][0]["text"] == "Hello!"
    assert response.headers[IGNORED] == "messages.content.image, messages.content.document"
    (prompt,) = model.prompts
    assert prompt.text.count("is left out") == 2
    count = server.post(f"{MESSAGES}/count_tokens", **body).json()["input_tokens"]
    assert count == len(prompt.tokens)
    for block in (IMAGE, PDF):  # A user who attaches one should learn that it was not read.
        assert server.post(MESSAGES, **body | {"messages": [user([block])]}).status_code == 400


def test_a_results_image_gets_a_model_that_sees_if_there_is_one(server, model, own_logits_server):
    body = {"model": "claude-opus-5", "messages": READ_FILES, "max_tokens": 1}
    assert server.post(MESSAGES, **body).json()["model"] == "seeing"
    assert own_logits_server.post(MESSAGES, **body).json()["model"] == "random"


def test_anthropics_clients_can_list_the_models(server):
    listed = httpx.get(f"{server.url}/v1/models", headers={"X-Api-Key": server.key}).json()
    short = next(each for each in listed["data"] if each["display_name"] == "short")
    assert (short["type"], short["max_input_tokens"]) == ("model", 128)
    assert httpx.get(f"{server.url}/v1/models", headers={"X-Api-Key": "wrong"}).status_code == 401
