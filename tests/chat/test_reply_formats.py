"""Every format parses its own syntax, and whatever its grammar allows is a valid call."""

import json
import random
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from inferry.chat.parser import ReplyParser
from inferry.chat.reply_formats import FORMATS
from inferry.chat.reply_formats.base import ReplyOptions
from inferry.chat.reply_formats.syntax.calls import PastCall
from inferry.core.chat import Tool, ToolChoice
from inferry.core.errors import InvalidRequestError
from inferry.core.tool_formats import TOOL_FORMATS
from tests.chat.replies import parse_pieces
from tests.chat.templated import Templated

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
DOCS = Path(__file__).parents[2] / "docs"


def closed(properties, required):
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


SHORT = {"type": "string", "maxLength": 3}
LABEL = closed(
    {
        "text": SHORT,
        "size": {"enum": [1, 12]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"anyOf": [{"enum": ["cm", "in"]}, {"type": "null"}]},
        "points": {
            "type": "array",
            "items": {"$ref": "#/$defs/point"},
            "minItems": 1,
            "maxItems": 2,
        },
    },
    ["text", "size"],
) | {"$defs": {"point": closed({"on": {"type": "boolean"}, "tag": SHORT}, ["on"])}}
TOOLS = [Tool("label", None, LABEL, strict=True), Tool("label_all", strict=True)]
SCHEMAS = {"label": LABEL, "label_all": closed({}, [])}
CALLS = [
    ("label", {"text": "12", "size": 12, "unit": None, "points": [{"on": True, "tag": "<é>"}]}),
    ("label_all", {}),
]


@pytest.fixture(scope="module", params=FORMATS)
def name(request):
    return request.param


@pytest.fixture(scope="module", params=["tokens", "text"])
def model(request, name, tmp_path_factory):
    """A vocabulary may have a format's markers as special tokens, or may spell the plain tags."""
    markers = FORMATS[name].markers(ReplyOptions("optional", TOOLS))
    special = [each for each in markers if request.param == "tokens" or re.search(r"[|｜\]]", each)]
    template = TURNS + "{# " + "".join(FORMATS[name].thinking or ()) + " #}"
    return Templated(tmp_path_factory.mktemp(name), template, special, tool_format=name)


def spelled(model):
    return model.format.spell_calls([PastCall(*call) for call in CALLS])


def sample(model, options, seed, answer=None):
    """The thinking, text and calls of a reply of random tokens that the grammar allows."""
    rng = random.Random(seed)
    guide = model.guide(options, answer)
    tokens = []
    while not guide.complete:
        allowed = np.flatnonzero(guide.mask).tolist()
        markers = [token for token in allowed if token in model.tokenizer.markers]
        token = rng.choice(markers if markers and rng.random() < 0.4 else allowed)
        if token in model.ends or (guide.mask[model.ends[0]] and rng.random() < 0.4):
            break
        tokens.append(token)
        guide.advance(token)
        assert len(tokens) < 3000, model.tokenizer.decode(tokens)
    return parse_pieces(model.pieces(tokens, options), model.format, options)


def options_for(model, **fields):
    """Formats with channels begin a message only where the reply may think."""
    return ReplyOptions("never" if model.format.thinking else "optional", guided=True, **fields)


def test_the_option_and_the_manual_name_every_format():
    assert sorted(TOOL_FORMATS) == sorted(["auto", *FORMATS])
    page = (DOCS / "tools.md").read_text(encoding="utf-8")
    assert [name for name in FORMATS if f"`{name}`" not in page] == []


def test_spelled_calls_fit_the_grammar_and_parse_back(model):
    reply = spelled(model)
    options = ReplyOptions("optional", TOOLS)
    for pieces in ([reply], list(reply), model.pieces(model.tokens(reply), options)):
        reasoning, text, calls = parse_pieces(pieces, model.format, options)
        assert (reasoning, text) == ("", "")
        assert [(called, json.loads(arguments)) for called, arguments in calls] == CALLS
    for mode in ("auto", "required"):
        options = ReplyOptions("optional", TOOLS, ToolChoice(mode), guided=True)
        assert model.refused_part(reply, options) is None
    assert model.refused_part(reply.replace("12", "1234"), options)


@pytest.mark.parametrize("name", ["granite", "phi4", "qwen3_coder", "llama3"])
def test_a_familys_other_way_to_call_is_held_to_the_schema_too(tmp_path, name):
    model = Templated(tmp_path, TURNS, ["<|python_tag|>"], tool_format=name)
    reply = model.format.variants[0].spell([PastCall(*CALLS[0])])
    options = ReplyOptions("never", TOOLS, guided=True)
    assert model.refused_part(reply, options) is None
    assert model.refused_part(reply.replace("12", "1234"), options)


def test_a_call_that_is_cut_anywhere_leaves_no_markup(model):
    options = ReplyOptions("optional", TOOLS)
    pieces = model.pieces(model.tokens(spelled(model)), options)
    for count in range(1, len(pieces)):
        _, text, _ = parse_pieces(["".join(pieces[:count])], model.format, options, cut=True)
        assert re.fullmatch("[a-z ]*", text)  # A few formats begin with a word.


def test_whatever_the_grammar_allows_is_parsed_as_valid_calls(model):
    options = options_for(model, tools=TOOLS, tool_choice=ToolChoice("required"))
    for seed in range(4):
        _, text, calls = sample(model, options, seed)
        assert calls
        assert not text.strip()
        for called, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[called])
    named = options_for(model, tools=TOOLS, tool_choice=ToolChoice("required", "label_all", False))
    assert sample(model, named, 0)[2] == [("label_all", "{}")]


def test_a_constraint_holds_the_text_whatever_markup_is_around_it(model):
    options = options_for(model, constrained=True)
    for seed in range(3):
        assert re.fullmatch(" [xy]{3}", sample(model, options, seed, "start: / [xy]{3}/")[1])


@pytest.mark.parametrize("thinking", ["open", "optional"])
@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_a_constraint_begins_after_the_thinking(tmp_path, special, thinking):
    model = Templated(tmp_path, TURNS + "{# <think> #}", special)
    options = ReplyOptions(thinking, guided=True, constrained=True)
    thought = ("<think>" if thinking == "optional" else "") + "Maybe no.</think>"
    assert model.refused_part(thought + "yes", options, 'start: "yes"') is None
    assert model.refused_part(thought + "no", options, 'start: "yes"') == "no</s>"


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "lfm2", "minimax_m3"])
def test_an_optional_argument_may_follow_a_later_required_one(tmp_path, name):
    model = Templated(tmp_path, TURNS, ['<|"|>'], tool_format=name)
    tools = [Tool("f", None, closed({"a": SHORT, "b": SHORT}, ["b"]))]
    options = ReplyOptions("never", tools, ToolChoice("required"), guided=True)
    reply = model.format.spell_calls([PastCall("f", {"b": "x", "c": "y"})])
    assert model.refused_part(re.sub(r"\bc\b", "a", reply), options) is None
    assert model.refused_part(re.sub(r"\bc\b", "b", reply), options)
    assert model.refused_part(model.format.spell_calls([PastCall("f", {"a": "x"})]), options)


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "lfm2", "minimax_m3"])
def test_odd_schemas_are_enforced_as_far_as_they_can_be(tmp_path, name):
    model = Templated(tmp_path, TURNS, ['<|"|>'], tool_format=name)
    odd = {
        "tree": {"$ref": "#/$defs/tree"},
        "any": True,
        "free": {"type": "object"},
        "day": {"type": "string", "format": "date", "pattern": "(?=2)"},
    }
    tree = {"type": "object", "properties": {"child": {"$ref": "#/$defs/tree"}}}
    tools = [Tool("f", None, {"properties": odd, "$defs": {"tree": tree}})]
    options = ReplyOptions("never", tools, ToolChoice("required"), guided=True)
    call = PastCall("f", {"tree": {"child": {"child": {}}}, "any": "x", "day": "2024-05-02"})
    assert model.refused_part(model.format.spell_calls([call]), options) is None


@pytest.mark.parametrize("name", ["qwen3_coder", "glm", "minimax_m3"])
def test_an_inherited_parameter_keeps_its_type(tmp_path, name):
    model = Templated(tmp_path, TURNS, tool_format=name)
    base = {"type": "object", "properties": {"code": {"type": "string"}}}
    own = {"properties": {"count": {"type": "integer"}}}
    schema = {"allOf": [{"$ref": "#/$defs/base"}, own], "$defs": {"base": base}}
    options = ReplyOptions("never", [Tool("f", None, schema)], ToolChoice("required"), guided=True)
    arguments = {"code": "1", "count": 2}
    reply = model.format.spell_calls([PastCall("f", arguments)])
    assert model.refused_part(reply, options) is None
    parser = ReplyParser(model.format, options)
    parser.feed(reply, last=True)
    assert json.loads("".join(call.arguments for call in parser.take().calls)) == arguments


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (
            {"properties": {"a": {"type": "string", "pattern": "(?!x)"}}},
            "`pattern` at #/properties/a",
        ),
        ({"properties": {"a": SHORT}, "minProperties": 1}, "`minProperties` at #"),
    ],
)
def test_a_strict_tool_is_refused_where_a_raw_syntax_cannot_keep_it(schema, words):
    options = ReplyOptions(tools=[Tool("f", None, schema, strict=True)], guided=True)
    with pytest.raises(InvalidRequestError, match=f"strict tool f .*{words}"):
        FORMATS["qwen3_coder"].grammar(options, None, lambda marker: None)


def test_the_manuals_example(tmp_path, monkeypatch):
    page = (DOCS / "adding-a-reply-format.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    monkeypatch.setitem(FORMATS, "ponder", names["Ponder"]())
    reply = re.search(r"```text\n(.*?)\n```", page, re.DOTALL)[1]
    template = (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for call in m.tool_calls %}<do tool={{ call.function.name }}>"
        "{% for key, value in call.function.arguments.items() %}<with {{ key }}>{{ value }}</with>"
        "{% endfor %}</do>{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}{# <ponder> #}"
    )
    model = Templated(tmp_path, template)
    assert model.format.name == "ponder"
    tools = [
        Tool("weather", None, closed({"city": {"type": "string"}, "days": {"type": "integer"}}, []))
    ]
    options = ReplyOptions("optional", tools)
    expected = ("I need the weather.", "One moment.", [("weather", '{"city": "Köln", "days": 2}')])
    assert parse_pieces(list(reply), model.format, options) == expected
    assert model.refused_part(reply, options) is None
