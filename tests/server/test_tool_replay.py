"""Each format's output, from a model that writes nothing else, through the whole server."""

import json

import pytest

from tests.support import HELLO, tool, twins
from tests.support.server import serve

TOOLS = [tool("weather", {"city": {"type": "string"}}), tool("add", {"terms": {"type": "array"}})]
CALLS = [("weather", {"city": "Köln"}), ("add", {"terms": [1, 2.5]})]
FIRST = '{"name": "weather", "arguments": {"city": "Köln"}}'
SECOND = '{"name": "add", "arguments": {"terms": [1, 2.5]}}'
SCRIPTS = {
    "hermes": [
        "<think>",
        "\nTwo things, then.\n",
        "</think>",
        "\n\nOn it!\n",
        "<tool_call>",
        f"\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    ],
    "llama3": ["<|python_tag|>", f"{FIRST}; {SECOND}".replace("arguments", "parameters")],
    "mistral": ["[TOOL_CALLS]", f" [{FIRST}, {SECOND}]"],
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("scripted"), ""
    for name, parts in SCRIPTS.items():
        twins.save_scripted(folder / name, parts)
        text += f'[models.{name}]\nsource = "{name}"\ntool_format = "{name}"\n'
    (folder / "inferry.toml").write_text(text)
    with serve("--config", folder / "inferry.toml") as server:
        yield server


@pytest.mark.parametrize("name", SCRIPTS)
def test_two_parallel_calls_streamed_and_whole(scripted, name):
    options = {"model": name, "messages": HELLO, "tools": TOOLS}
    whole = scripted.openai.chat.completions.create(**options)
    with scripted.openai.chat.completions.stream(**options) as stream:
        pieces = [event for event in stream if event.type.endswith("arguments.delta")]
        streamed = stream.get_final_completion()
    assert {piece.index for piece in pieces} == {0, 1}
    assert len(pieces) > 4
    for (choice,) in (whole.choices, streamed.choices):
        calls = choice.message.tool_calls
        assert [
            (call.function.name, json.loads(call.function.arguments)) for call in calls
        ] == CALLS
        assert calls[0].id != calls[1].id
        assert name != "mistral" or len(calls[0].id) == 9
        assert choice.finish_reason == "tool_calls"
        said = (getattr(choice.message, "reasoning_content", None), choice.message.content or None)
        assert said == (("Two things, then.", "On it!") if name == "hermes" else (None, None))

    # The reply goes back as history.
    results = [{"role": "tool", "tool_call_id": call.id, "content": "1"} for call in calls]
    options["messages"] = [*HELLO, whole.choices[0].message, *results]
    again = scripted.openai.chat.completions.create(**options, parallel_tool_calls=False)
    assert [call.function.name for call in again.choices[0].message.tool_calls] == ["weather"]


def test_thinking_and_tools_can_be_switched_off(scripted):
    options = {
        "tool_choice": "none",
        "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    reply = scripted.openai.chat.completions.create(
        model="hermes", messages=HELLO, tools=TOOLS, **options
    )
    assert reply.choices[0].message.content == "".join(SCRIPTS["hermes"][3:])
