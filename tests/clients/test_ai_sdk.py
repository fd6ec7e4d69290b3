"""Vercel's AI SDK, against a real server with a scripted model."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.npm import PACKAGES, run_node
from tests.support.scripted_model import call, serve_scripted, think

SCRIPT = Path(__file__).parent / "npm" / "tool_loop.mjs"
REPLIES = [
    think("One at a time.") + "First Köln.\n" + call("temperature", city="Köln"),
    think("Now the other.") + call("temperature", city="Oslo"),
    "They are alike.",
]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with serve_scripted(tmp_path_factory.mktemp("agent"), key="secret") as running:
        yield running


def run_loop(agent, folder, api, stream, options):
    server, model = agent
    model.will_say(*REPLIES)
    (folder / "node_modules").symlink_to(PACKAGES)
    settings = {"url": server.url, "key": server.key, "api": api, "stream": stream}
    argument = json.dumps(settings | {"options": options})
    done = run_node(shutil.copy(SCRIPT, folder), argument, home=folder, folder=folder)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [(step["text"], step["cities"], step["finishReason"]) for step in result["steps"]] == [
        ("First Köln.", ["Köln"], "tool-calls"),
        ("", ["Oslo"], "tool-calls"),
        ("They are alike.", [], "stop"),
    ]
    assert not any(step["warnings"] for step in result["steps"])
    assert "28 degrees in Köln" in model.prompts[1].text
    assert "28 degrees in Oslo" in model.prompts[2].text
    return result


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{}, {"store": True}, {"store": False}])
def test_a_tool_loop_over_responses(agent, tmp_path, stream, options):
    result = run_loop(agent, tmp_path, "responses", stream, options)
    assert ("item_reference" in result["sentTypes"]) == options.get("store", True)
    _, model = agent
    assert all(reply in model.prompts[2].text for reply in REPLIES[:2])  # With their thinking.


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_is_shown_where_a_summary_is_asked_for(agent, tmp_path, stream):
    options = {"forceReasoning": True, "reasoningSummary": "auto", "reasoningEffort": "low"}
    result = run_loop(agent, tmp_path, "responses", stream, options)
    assert [step["reasoning"] for step in result["steps"]] == [
        "One at a time.",
        "Now the other.",
        "",
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_chat(agent, tmp_path, stream):
    run_loop(agent, tmp_path, "chat", stream, {})
