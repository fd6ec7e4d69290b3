"""Thinking and tool calls, whole and cut at every place."""

import json

import pytest

from inferry.chat.parser import ReplyParser
from inferry.chat.reply_formats import FORMATS
from inferry.chat.reply_formats.base import ReplyOptions
from inferry.core.chat import Tool, ToolChoice
from tests.chat.replies import every_split, parse_pieces

HERMES = FORMATS["hermes"]
LLAMA3 = FORMATS["llama3"]
MISTRAL = FORMATS["mistral"]
FIRST = r'{"city": "K\u00f6ln \"}\\", "at": [1, {"a": null}]}'
SECOND = '{"note": "</tool_call>"}'
CALLS = [("weather", FIRST), ("save", SECOND)]


def call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def hermes(*bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


BODIES = [call(*each) for each in CALLS]
LLAMA_BODIES = [call(*each, "parameters") for each in CALLS]
CASES = [
    (HERMES, hermes(*BODIES), "", "", CALLS),
    (
        HERMES,
        "<think>\nHm <b>.\n</think>\n\nOn it.\n\n" + hermes(*BODIES),
        "Hm <b>.",
        "On it.",
        CALLS,
    ),
    (LLAMA3, "; ".join(LLAMA_BODIES), "", "", CALLS),
    (LLAMA3, "<|python_tag|>" + "\n".join(LLAMA_BODIES), "", "", CALLS),
    (MISTRAL, f"[TOOL_CALLS] [{', '.join(BODIES)}]", "", "", CALLS),
    (MISTRAL, f"Sure.[TOOL_CALLS][{BODIES[0]}] Done.", "", "Sure.Done.", CALLS[:1]),
    (HERMES, hermes('{"arguments": {"a": 1}, "name": "save"}'), "", "", [("save", '{"a": 1}')]),
    (HERMES, hermes('{"name": "save"}'), "", "", [("save", "{}")]),
    (HERMES, hermes(call("save", r'"{\"a\": 1}"')), "", "", [("save", '{"a": 1}')]),
    (HERMES, '<tool_call>{"name": "save", "arguments": {"a', "", "", [("save", '{"a')]),
    (None, "<think>Never done", "Never done", "", []),
]
CASES += [
    # What a model makes up after its call is not passed on.
    (HERMES, hermes(BODIES[0]) + "\n<tool_response>Sunny</tool_response>", "", "", CALLS[:1]),
    (HERMES, f"<tool_call>[{', '.join(BODIES)}]</tool_call>", "", "", CALLS),
    (HERMES, "<tool_call>[]</tool_call>None fits.", "", "None fits.", []),
    # What is no call stays as text, without its markers.
    (HERMES, hermes('{"tool": 1}'), "", '\n{"tool": 1}', []),
    (HERMES, hermes('{"name": 5, : ]}'), "", '\n{"name": 5, : ]}', []),
    (None, "</think>Yes", "", "Yes", []),
]
PLAIN = [
    (HERMES, " a < b, and <tool_cal \n"),
    (HERMES, "Write <tool_call> and then JSON. <think>"),
    (LLAMA3, '{"name": "Ada", "parameters": {"age": 36}}'),
    (LLAMA3, '{"name": "weather"} is a tool'),
    (MISTRAL, "[1, 2] [TOOL"),
    (FORMATS["glm"], "Write <tool_call> and a name"),
    (FORMATS["functionary_v3_2"], "Try\n>>> x = 1\n>>>y\n2"),
    (FORMATS["granite"], "<response>XML</response>"),
    (FORMATS["harmony"], "No header at all"),
    (None, "\n\n" + hermes(*BODIES)),
]


def parse(pieces, reply_format, thinking="optional", parallel=True):
    """With no format, the request has no tools."""
    tools = [Tool("weather"), Tool("save")] if reply_format else []
    options = ReplyOptions(thinking, tools, ToolChoice(parallel=parallel))
    return parse_pieces(pieces, reply_format or HERMES, options)


@pytest.mark.parametrize(
    ("reply_format", "output", "reasoning", "text", "calls"),
    CASES + [(reply_format, text, "", text, []) for reply_format, text in PLAIN],
)
def test_every_split_gives_the_same_result(reply_format, output, reasoning, text, calls):
    for pieces in every_split(output):
        assert parse(pieces, reply_format) == (reasoning, text, calls), pieces


def test_thinking_that_the_prompt_opened():
    assert parse(list("\nSo.\n</think>\nYes"), None, "open") == ("So.", "Yes", [])
    assert parse(["<think>x</think>"], None, "never") == ("", "<think>x</think>", [])


def test_one_call_where_parallel_calls_are_off():
    assert parse(list(hermes(*BODIES)), HERMES, parallel=False) == ("", "", CALLS[:1])


TYPED = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
    "list": {"type": "array"},
}
SAVE = Tool("save", None, {"properties": TYPED, "$defs": {"word": {"type": "string"}}})


def qwen(**values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=save>\n{tags}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "output", "arguments"),
    [
        (
            "qwen3_coder",
            qwen(text="1", count="1", maybe="1"),
            {"text": "1", "count": 1, "maybe": "1"},
        ),
        ("qwen3_coder", qwen(text='\n "a" \\ <b>\n'), {"text": '\n "a" \\ <b>\n'}),
        ("qwen3_coder", qwen(text="", maybe="None"), {"text": "", "maybe": None}),
        (
            "qwen3_coder",
            qwen(list="['a', True]", count="NaN"),
            {"list": ["a", True], "count": "NaN"},
        ),
        ("qwen3_coder", qwen(other="2", more="two"), {"other": 2, "more": "two"}),
        ("qwen3_coder", qwen(count=3).removeprefix("<tool_call>\n"), {"count": 3}),
        ("qwen3_coder", qwen(), {}),
        ("glm", "<tool_call>save</tool_call>", {}),
        (
            "minicpm",
            '<function name="save"><param name="text"><![CDATA[</param>]]></param></function>',
            {"text": "</param>"},
        ),
        (
            "lfm2",
            r"""<|tool_call_start|>[save(text='it's \'\x41"\d', list=[(1,None), {'a':-1e3},],)]""",
            {"text": """it's 'A"\\d""", "list": [[1, None], {"a": -1000.0}]},
        ),
        (
            "gemma4",
            '<|tool_call>call:save{a b:{1:<|"|>x,"}\n<|"|>},list:[],maybe:None}<tool_call|>',
            {"a b": {"1": 'x,"}\n'}, "list": [], "maybe": None},
        ),
        (
            "harmony",
            '<|channel|>commentary to=functions.save <|constrain|>json<|message|>{"count":1}',
            {"count": 1},
        ),
        ("granite", '<tool_call>[{"arguments": {"count": 1}, "name": "save"}]', {"count": 1}),
        ("phi4", 'functools[{"name": "save", "arguments": {"count": 1}}]', {"count": 1}),
    ],
)
def test_arguments_become_json(name, output, arguments):
    for pieces in every_split(output):
        _, text, calls = parse_pieces(pieces, FORMATS[name], ReplyOptions("optional", [SAVE]))
        assert (text, [(call, json.loads(source)) for call, source in calls]) == (
            "",
            [("save", arguments)],
        )


def test_a_raw_string_streams_before_its_end():
    parser = ReplyParser(FORMATS["qwen3_coder"], ReplyOptions(tools=[SAVE]))
    parser.feed(qwen(text="A long file").partition(" file")[0])
    assert parser.take().calls[0].arguments == '{"text": "A long'


def test_a_cut_answer_in_json_is_not_taken_for_llamas_call():
    options = ReplyOptions(tools=[SAVE])
    assert parse_pieces(['{"name": "Ad'], LLAMA3, options, cut=True)[1] == '{"name": "Ad'
    assert parse_pieces(['{"name": "sa'], LLAMA3, options, cut=True)[1] == ""
