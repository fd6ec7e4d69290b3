"""Thinking and tool calls, whole and cut at every place."""

import pytest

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
PLAIN = [
    (HERMES, " a < b, and <tool_cal \n"),
    (HERMES, "Write <tool_call> and then JSON. <think>"),
    (HERMES, hermes('{"tool": 1}')),
    (HERMES, hermes('{"name": 5, : ]}')),
    (LLAMA3, '{"name": "Ada", "parameters": {"age": 36}}'),
    (LLAMA3, '{"name": "weather"} is a tool'),
    (MISTRAL, "[1, 2] [TOOL"),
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
