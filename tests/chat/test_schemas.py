"""What a model can write under the schemas that libraries and agents send."""

import enum
import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import inferry
from inferry.core.chat import Message, Tool, ToolChoice
from inferry.core.requests import ChatPrompt, Constraint, TextPrompt
from tests.chat.steered import SteeredModel, save_vocabulary

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
HELLO = [Message("user", "Hi")]
REQUIRED = ToolChoice("required")


def closed(required=(), **properties):
    fields = {"properties": properties, "required": list(required), "additionalProperties": False}
    return {"type": "object"} | fields


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    name: str = ""


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Home(pydantic.BaseModel):
    note: str | None = None
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]
    paint: dict[Colour, int] = {}
    visitor: Cat | None = None
    next_door: "Home | None" = None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = save_vocabulary(tmp_path_factory.mktemp("schemas") / "model.gguf")
    return SteeredModel(path, context=10**6, tool_format="hermes")


def constraint_of(schema):
    return Constraint("json_schema", json.dumps(schema), "json_schema")


def writes(model, schema, value):
    text = value if isinstance(value, str) else json.dumps(value)
    choice = model.say(text, TextPrompt("Hi"), constraint=constraint_of(schema))
    return choice is not None and choice.text == text


def calls(model, tools, arguments):
    call = json.dumps({"name": tools[-1].name, "arguments": arguments})
    prompt = ChatPrompt(HELLO, tools)
    choice = model.say(f"<tool_call>\n{call}\n</tool_call>", prompt, tool_choice=REQUIRED)
    return choice is not None and json.loads(choice.tool_calls[0].arguments) == arguments


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING | {"maxLength": 5}, '"caf\\u00e9\\ud83d\\ude42"'),
        (closed(a={"items": STRING}), {"a": ["café"]}),
        ({"type": "object", "properties": {"a": STRING}}, {"café 🙂": {"é": "é"}}),
        (STRING | {"pattern": "^c"}, '"café"'),
    ],
)
def test_any_character_may_be_escaped(model, schema, value):
    assert writes(model, schema, value)


def test_an_escape_leads_to_nothing_else(model):
    assert not writes(model, STRING, '"\\ud83d"')
    pattern = STRING | {"pattern": "^c"}
    for schema in (pattern, {"allOf": [pattern, {"maxLength": 9}]}):
        assert not writes(model, schema, '"caf\\u000e9"')
    assert not writes(model, {"patternProperties": {"^c": INTEGER}}, '{"caf\\u000e9": 1}')
    assert not writes(model, {"properties": {"a": INTEGER}}, '{"\\u0061": "x"}')
    assert not writes(model, {"properties": {"é": INTEGER}}, '{"\\u00e9": "x"}')


def test_optional_keys_come_anywhere_and_once(model):
    schema = closed(["b", "d"], a=INTEGER, b=INTEGER, c=INTEGER, d=INTEGER)
    for keys in ["bd", "abcd", "bda", "cbda", "bdca"]:
        assert writes(model, schema, dict.fromkeys(keys, 1))
        assert calls(model, [Tool("f", None, schema)], dict.fromkeys(keys, 1))
    for keys in ["b", "db", "abda", "bbd", "bde"]:
        assert not writes(model, schema, "{" + ", ".join(f'"{key}": 1' for key in keys) + "}")
    many = {"properties": {f"k{number}": INTEGER for number in range(100)}, "required": ["k99"]}
    assert writes(model, many, {"k80": 1, "k99": 1, "other": None, "k70": 1, "k0": 1})


def test_optional_keys_come_late_under_inheritance_and_in_tuples(model):
    base = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "required": ["b"]}
    own = {"properties": {"a": {"minimum": 1}, "parent": {"allOf": [{"$ref": "#"}, {}]}}}
    derived = {"allOf": [{"$ref": "#/$defs/base"}, own], "$defs": {"base": base}}
    assert writes(model, derived, {"parent": {"b": 1, "a": 2}, "b": 1, "a": 2})
    for wrong in [{"a": 1}, {"b": 1, "a": 0}, {"b": 1, "a": "x"}, {"b": 1, "parent": {}}, []]:
        assert not writes(model, derived, wrong)
    pair = {"type": "array", "prefixItems": [STRING, base], "minItems": 2, "maxItems": 2}
    assert writes(model, pair, ["x", {"b": 1, "a": 2}])
    for wrong in [["x"], [1, {"b": 1}], ["x", {"b": 1}, 1]]:
        assert not writes(model, pair, wrong)


def test_a_calls_arguments_need_no_spaces(model):
    tools = [Tool("f", None, closed(a={"items": INTEGER}, b={}))]
    arguments = '{"a":[1,2, 3],"b":{"c":[4,5]}}'
    call = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    choice = model.say(call, ChatPrompt(HELLO, tools), tool_choice=REQUIRED)
    assert choice.tool_calls[0].arguments == arguments
    assert not writes(model, tools[0].parameters, arguments)


def test_pydantics_schemas(model):
    schema = Home.model_json_schema()
    home = {"pets": [{"lives": 3, "kind": "cat"}, {"kind": "puppy"}], "note": None}
    value = {"next_door": home, "pets": [], "visitor": {}, "paint": {"blue": 1, "red": 2}}
    Home.model_validate(value)
    assert writes(model, schema, value)
    assert calls(model, [Tool("f", None, schema, strict=True)], value)
    for pet in [{}, {"lives": 3}, {"kind": "cat", "lives": "x"}, {"kind": "cow"}]:
        assert not writes(model, schema, {"pets": [pet]})
    assert not writes(model, schema, {"pets": [], "paint": {"green": 1}})


@pytest.mark.parametrize(
    ("schema", "fitting", "unfitting"),
    [
        # zod's records, formats, reused parts, optional values and unions.
        ({"propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, {"a": "x"}),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"y": 1}),
        (STRING | {"format": "cuid2"}, '"x"', "1"),
        (STRING | {"format": "date"}, '"2024-01-31"', '"x"'),
        (closed(a=INTEGER, b={"$ref": "#/properties/a"}), {"b": 1}, {"b": "x"}),
        ({"anyOf": [{"not": {}}, STRING]}, '"x"', "1"),
        ({"oneOf": [{"$ref": "#/$defs/a"}, INTEGER], "$defs": {"a": STRING}}, "1", "null"),
        ({"allOf": [{"properties": {"a": INTEGER}}, {"required": ["a"]}]}, {"a": 1}, {}),
        ({"items": INTEGER, "uniqueItems": False, "minItems": 2, "maxItems": 3}, [1, 1], [1]),
        ({"type": ["array", "null"], "items": STRING, "maxItems": 1}, "null", ["a", "b"]),
        ({"$ref": "#a", "definitions": {"x": INTEGER | {"$anchor": "a"}}}, "1", '"x"'),
        ({"$id": "https://example.com/s", "items": {"$ref": "s"}, "type": "array"}, [[]], [1]),
        (closed(a={"enum": []}, b=False, c=INTEGER), {"c": 1}, {"b": 1}),
        (closed(['"\n\x7f'], **{'"\n\x7f': INTEGER}), '{"\\"\\n\x7f": 1}', {}),
    ],
)
def test_what_generators_write_is_enforced(model, schema, fitting, unfitting):
    assert writes(model, schema, fitting)
    assert not writes(model, schema, unfitting)


@pytest.mark.parametrize(
    ("part", "keyword", "fitting", "unfitting"),
    [
        ({"$ref": "#/$defs/absent"}, "$ref", [], None),
        ({"$ref": "other.json"}, "$ref", [], None),
        (STRING | {"pattern": r"^(?!\.)\w+$", "maxLength": 3}, "pattern", ".", "long"),
        ({"type": "datetime"}, "type", 1, None),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, "uniqueItems", [1, 1], ["x"]),
        (INTEGER | {"minimum": 2, "maximum": 1}, "maximum", 3, 0),
        (INTEGER | {"minimum": "2"}, "minimum", 0, "x"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1, "x"),
        ({"type": "object", "properties": []}, "properties", {"x": 1}, 1),
        ({"$ref": "#/$defs/number", "type": "string"}, "$ref", "x", 1),
    ],
)
def test_only_what_cannot_be_enforced_is_left_out(model, part, keyword, fitting, unfitting):
    schema = closed(["a", "b"], a=part, b={"$ref": "#/$defs/number"})
    schema["$defs"] = {"number": INTEGER}
    tools = [Tool("sound", None, closed(), strict=True), Tool("f", None, schema)]
    accepted = model.prepare(ChatPrompt(HELLO, tools), tool_choice=REQUIRED).accepted
    assert accepted.unenforced == [f"tools.f.properties.a.{keyword}"]
    assert calls(model, tools, {"a": fitting, "b": 1})
    assert not calls(model, tools, {"a": fitting, "b": "x"})
    assert unfitting is None or not calls(model, tools, {"a": unfitting, "b": 1})

    place = f"because of `{keyword}` at #/properties/a: "
    with pytest.raises(inferry.InvalidRequestError) as caught:
        model.prepare(ChatPrompt(HELLO, [Tool("f", None, schema, strict=True)]))
    assert str(caught.value).startswith(f"the strict tool f cannot be enforced, {place}")
    with pytest.raises(inferry.InvalidRequestError) as caught:
        model.prepare(TextPrompt("Hi"), constraint=constraint_of(schema))
    assert str(caught.value).startswith(f"json_schema cannot be enforced, {place}")


def test_the_names_fit_a_header(model):
    schema = {"properties": {f"é,\r\n{number}": {"type": "?"} for number in range(50)}}
    prompt = ChatPrompt(HELLO, [Tool("f", None, schema)])
    names = model.prepare(prompt, tool_choice=REQUIRED).accepted.unenforced
    assert (len(names), names[-1]) == (17, "tools.34_more")
    assert names[0] == "tools.f.properties.%C3%A9%2C%0D%0A0.type"


def test_an_agents_hundreds_of_tools(model):
    properties = {f"key{number}": STRING | {"description": "A key."} for number in range(10)}
    tools = [Tool(f"tool{number}", "A tool.", closed(**properties)) for number in range(300)]
    huge = closed(a={"anyOf": [{"const": number} for number in range(3000)]})
    prompt = ChatPrompt(HELLO, [Tool("huge", None, huge), *tools])
    assert calls(model, prompt.tools, {"key7": "x", "key2": "y"})
    assert model.prepare(prompt, tool_choice=REQUIRED).accepted.unenforced == [
        "tools.huge.properties"
    ]


def random_schema(rng, depth=3):
    kind = rng.choice(["leaf", "object", "object", "array", "anyOf"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice([INTEGER, STRING, {"enum": [1, "x"]}, {}, {"$ref": "#/$defs/flag"}])
    if kind == "anyOf":
        return {"anyOf": [random_schema(rng, depth - 1) for _ in range(2)]}
    schema = rng.choice([{"type": kind}, {"type": [kind, "null"]}, {}]).copy()
    if kind == "array":
        sizes = rng.choice([{}, {"minItems": 2}, {"maxItems": 1}, {"minItems": 1, "maxItems": 2}])
        return schema | sizes | {"items": random_schema(rng, depth - 1)}
    keys = rng.sample("abc", rng.randint(0, 3))
    schema["properties"] = {key: random_schema(rng, depth - 1) for key in keys}
    schema["required"] = keys[: rng.randint(0, 1)]
    return schema | rng.choice([{}, {"additionalProperties": rng.choice([False, INTEGER])}])


def random_value(rng, schema):
    """One that mostly fits."""
    if "anyOf" in schema:
        return random_value(rng, rng.choice(schema["anyOf"]))
    if "items" in schema and rng.random() < 0.9:
        return [random_value(rng, schema["items"]) for _ in range(rng.randint(0, 3))]
    if "properties" in schema and rng.random() < 0.9:
        listed = schema["properties"]
        keys = rng.sample(list(listed), rng.randint(0, len(listed))) + ["z"] * rng.randint(0, 1)
        return {key: random_value(rng, listed.get(key, {})) for key in keys}
    return rng.choice([1, "x", True, None])


def test_the_grammar_agrees_with_a_validator(model):
    rng = random.Random(0)
    verdicts = []
    for _ in range(60):
        schema = random_schema(rng) | {"$defs": {"flag": {"type": "boolean"}}}
        for value in [random_value(rng, schema) for _ in range(5)]:
            verdicts.append(jsonschema.Draft202012Validator(schema).is_valid(value))
            assert writes(model, schema, json.dumps(value)) == verdicts[-1], (schema, value)
    assert 50 < sum(verdicts) < 250


SIZE = constraint_of(closed(["size", "count"], size={"enum": ["large", "small"]}, count=INTEGER))


@pytest.mark.parametrize(
    ("constraint", "begun", "rest"),
    [
        (SIZE, '{"size": "la', 'rge", "count": 2}'),
        (SIZE, '```json\n{\n  "size":"small",\n  "count": ', " 2}"),
        (SIZE, '<think>Hm.</think>\n\n{"size"', ': "large", "count": 2}'),
        (SIZE, '{"size": "large", "count": 2}', ""),
        (SIZE, "Here it is:", '{"size": "large", "count": 2}'),
        (Constraint("regex", r"\d{3}-é\d", "regex"), "123-é", "4"),
        (Constraint("choice", '["no", "never"]', "choices"), "ne", "ver"),
        (Constraint("choice", '["no", "never"]', "choices"), "now:", "no"),
        (Constraint("grammar", 'root ::= "(" root ")" | "x"', "grammar"), "((", "x))"),
    ],
)
def test_a_begun_reply_goes_on_from_there(model, constraint, begun, rest):
    prompt = ChatPrompt([*HELLO, Message("assistant", begun)], continue_final_message=True)
    choice = model.say(rest, prompt, constraint=constraint)
    assert (choice.text, choice.finish_reason) == (rest, "stop")


def test_a_reply_may_be_begun_in_its_thinking_but_not_wrongly(model):
    def begun(text):
        return ChatPrompt([*HELLO, Message("assistant", text)], continue_final_message=True)

    choice = model.say(
        '.</think>{"size": "large", "count": 2}', begun("<think>Hm"), constraint=SIZE
    )
    assert (choice.reasoning, json.loads(choice.text)["count"]) == (".", 2)
    with pytest.raises(inferry.InvalidRequestError, match="begun reply cannot be continued"):
        model.prepare(begun('{"size": "tiny'), constraint=SIZE)
