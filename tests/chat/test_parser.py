"""Thinking and tool calls, whole and cut at every place."""

import pytest

from inferry.chat.parser import ReplyParser
from inferry.chat.tool_formats import HERMES, LLAMA3, MISTRAL
from inferry.core.events import Update
from inferry.service.job_output import gather

FIRST, SECOND = r'{"city": "K\u00f6ln \"}\\", "at": [1, {"a": null}]}', '{"note": "</tool_call>"}'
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


def parse(pieces, tools, thinking="optional", parallel=True):
    parser, updates = ReplyParser(thinking, tools, ["weather", "save"], parallel), []
    for index, piece in enumerate(pieces):
        parser.feed(piece, last=index == len(pieces) - 1)
        parsed = parser.take()
        updates.append(
            Update(text=parsed.text, reasoning=parsed.reasoning, tool_calls=parsed.calls)
        )
    (choice,) = gather(updates, 1)
    assert len({each.id for each in choice.tool_calls}) == len(choice.tool_calls)
    return (
        choice.reasoning,
        choice.text,
        [(each.name, each.arguments) for each in choice.tool_calls],
    )


@pytest.mark.parametrize(
    ("tools", "output", "reasoning", "text", "calls"),
    CASES + [(tools, text, "", text, []) for tools, text in PLAIN],
)
def test_every_split_gives_the_same_result(tools, output, reasoning, text, calls):
    splits = [
        [output],
        list(output),
        *([output[:at], output[at:]] for at in range(len(output) + 1)),
    ]
    for pieces in splits:
        assert parse(pieces, tools) == (reasoning, text, calls), pieces


def test_thinking_that_the_prompt_opened():
    assert parse(list("\nSo.\n</think>\nYes"), None, "open") == ("So.", "Yes", [])
    assert parse(["<think>x</think>"], None, "never") == ("", "<think>x</think>", [])


def test_one_call_where_parallel_calls_are_off():
    assert parse(list(hermes(*BODIES)), HERMES, parallel=False) == ("", "", CALLS[:1])
