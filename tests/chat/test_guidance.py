"""Constraints on a random model, which would write noise without them."""

import contextlib
import json
import re

import jsonschema
import pytest

import inferry
from tests.support import HELLO, tool, twins

SCHEMA = {
    "type": "array",
    "minItems": 1,
    "maxItems": 3,
    "items": {
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": r"^\d{1,3}$"},
            "ok": {"type": "boolean"},
        },
        "required": ["code", "ok"],
        "additionalProperties": False,
    },
}
TOOLS = [tool("light", {"on": {"type": "boolean"}}), tool("fan", {"speed": {"enum": [1, 2]}})]
SAMPLED = {"temperature": 1.5, "seed": 0, "n": 8, "max_tokens": 400}


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def model(request, shared_session, tmp_path_factory):
    tokenizer = twins.make_tokenizer(request.param)
    folder = tmp_path_factory.mktemp(request.param)
    twins.save(folder, "llama", tokenizer=tokenizer, vocab_size=640, max_position_embeddings=2048)
    return shared_session.text(folder)


def texts(model, **options):
    choices = model.generate("Hi", raw=True, **SAMPLED | options).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    return [choice.text for choice in choices]


def test_schema(model):
    for text in texts(model, json_schema=SCHEMA):
        jsonschema.validate(value := json.loads(text), SCHEMA)
        assert all(item["code"].isascii() for item in value)
        assert text == json.dumps(value)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{2}/(é|🙂)[a-c]{0,4}"}, r"[0-9]{2}/(é|🙂)[a-c]{0,4}"),
        ({"regex": r"^ab?$"}, "ab?"),
        ({"choices": ["a.b", 'say "hi"\n', " 東京"]}, r'a\.b|say "hi"\n| 東京'),
        ({"choices": [""]}, ""),
        ({"regex": "<think>[ab]</think><s>"}, "<think>[ab]</think><s>"),
        ({"grammar": '?start: "a"'}, "a"),
        ({"grammar": 'start: "(" X ")"\nX: /[xy]{3}/'}, r"\([xy]{3}\)"),
        ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
    ],
)
def test_regex_choice_and_grammar(model, options, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(model, **options))


def test_a_complete_reply_at_the_token_limit_is_not_cut(model):
    assert model.generate("Hi", raw=True, regex="7", max_tokens=1).finish_reason == "stop"
    assert model.generate("Hi", raw=True, regex="7{99}", max_tokens=1).finish_reason == "length"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ("json_schema", {"$ref": "#/$defs/absent"}, "absent"),
        ("json_schema", "{", "not JSON"),
        ("regex", r"(?=a)b", "cannot be enforced"),
        ("grammar", "start: missing", "missing"),
        ("choices", [], "at least one"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, name, value, words):
    with pytest.raises(inferry.InvalidRequestError, match=words) as caught:
        model.generate(HELLO, **{name: value})
    assert caught.value.param == name


@pytest.mark.parametrize("thinking", [True, None])
def test_the_grammar_begins_after_the_thinking(model, thinking):
    think, done = (
        model.tokenize(tag, add_special_tokens=False).tokens[0] for tag in twins.ADDED[:2]
    )
    options = {"logit_bias": {think: 20, done: 16}, "frequency_penalty": 2, "max_tokens": 200}
    reply = model.generate(
        HELLO, choices=["  yes"], chat_template_kwargs={"enable_thinking": thinking}, **options
    )
    assert (reply.text, reply.finish_reason) == ("  yes", "stop")
    assert done in reply.tokens


@pytest.mark.parametrize("tool_format", ["hermes", "llama3", "mistral"])
def test_tool_choice_is_enforced_in_every_format(session, tiny, tool_format):
    model = session.text(tiny, tool_format=tool_format)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}

    def calls(**options):
        """For each choice, the names of the tools that it calls, or else its text."""
        no_thinking = {"enable_thinking": False}
        usual = SAMPLED | {"tools": TOOLS, "max_tokens": 4000, "chat_template_kwargs": no_thinking}
        choices = model.generate(HELLO, **usual | options).choices
        for choice in choices:
            for call in choice.tool_calls:
                jsonschema.validate(json.loads(call.arguments), schemas[call.name])
            if choice.tool_calls:
                assert (choice.finish_reason, choice.text) == ("tool_calls", "")
        return [[call.name for call in choice.tool_calls] or choice.text for choice in choices]

    required = calls(tool_choice="required", stop=["\n", "name"], n=24)
    assert {name for names in required for name in names} == set(schemas)
    assert max(map(len, required)) > 1
    assert {len(names) for names in calls(tool_choice="required", parallel_tool_calls=False)} == {1}
    assert calls(tool_choice={"type": "function", "function": {"name": "fan"}}) == [["fan"]] * 8
    assert all(each == "no" or isinstance(each, list) for each in calls(choices=["no"]))
    assert all(isinstance(each, str) for each in calls(tool_choice="none", max_tokens=20))

    # A strict tool leaves the model free to write text, and holds it to the schema if it calls.
    strict = [tool("light", {"on": {"type": "boolean"}}, strict=True)]
    assert all(isinstance(each, str) for each in calls(tools=strict, max_tokens=3, temperature=0))
    opening = {"hermes": "<tool_call>", "llama3": "<|python_tag|>", "mistral": "[TOOL_CALLS]"}
    bias = {model.tokenize(opening[tool_format]).tokens[1]: 100}
    assert calls(tools=strict, logit_bias=bias, parallel_tool_calls=False) == [["light"]] * 8


def test_the_deepest_grammars_leave_the_worker_alive(model):
    def link(number):
        return {"properties": {"x": {"$ref": f"#/$defs/d{number + 1}"}}, "required": ["x"]}

    chain = {f"d{number}": link(number) for number in range(670)} | {"d670": {"const": 1}}
    refs = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(2000)}
    rules = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(2000)) + 'r2000: "b"'
    for options in [
        {"json_schema": {"$defs": chain, "$ref": "#/$defs/d0"}},
        {"json_schema": {"$defs": refs | {"d2000": {"const": 1}}, "$ref": "#/$defs/d0"}},
        {"grammar": rules},
        {"grammar": "start: " + "(" * 50000 + '"a"' + ")" * 50000},
        {"regex": "(" * 50000 + "a" + ")" * 50000},
    ]:
        with contextlib.suppress(inferry.InvalidRequestError):
            model.generate("Hi", raw=True, max_tokens=2, **options)
    assert model.statistics().crashes == 0
