"""Anthropic's Messages API."""

import base64

import pytest

from tests.server.protocols.wire import (
    IGNORED,
    MESSAGES,
    SCHEMA,
    WEATHER,
    anthropic_tool,
    ask_anthropic,
    assistant,
    user,
)
from tests.support import HELLO, PROSE, image_part, noise, saved
from tests.support.scripted_model import call, think

COUNT = "/v1/messages/count_tokens"
TOOLS = [anthropic_tool(WEATHER)]
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Köln"}}
both_ways = pytest.mark.parametrize("stream", [False, True])


def text(words, **more):
    return {"type": "text", "text": words, **more}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **more}


def prompt_size(message):
    return sum(count for name, count in message["usage"].items() if name != "output_tokens")


@both_ways
def test_thinking_text_and_calls_are_blocks_in_order(server, model, stream):
    calls = call("weather", city="Köln") + "\n" + call("weather", city="東京")
    model.will_say(think("Two cities.") + "Let me look.\n" + calls)
    message = ask_anthropic(server, messages=HELLO, tools=TOOLS, stream=stream)
    thinking, said, first, second = message["content"]
    assert (thinking["type"], thinking["thinking"].strip()) == ("thinking", "Two cities.")
    assert thinking["signature"]
    assert (said["type"], said["text"].strip()) == ("text", "Let me look.")
    assert [first["input"], second["input"]] == [{"city": "Köln"}, {"city": "東京"}]
    assert (first["type"], first["name"]) == ("tool_use", "weather")
    assert first["id"] != second["id"]
    assert (message["stop_reason"], message["model"]) == ("tool_use", "scripted")
    assert prompt_size(message) == len(model.prompts[0].tokens)


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_comes_back_in_the_next_turn(server, model, stream, display):
    model.will_say(think("Köln, then.") + call("weather", city="Köln"), "Rain.")
    body = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}, "stream": stream}
    first = ask_anthropic(server, messages=HELLO, **body)
    assert bool(first["content"][0]["thinking"]) == (display == "summarized")
    answer = result("Wet") | {"tool_use_id": first["content"][1]["id"]}
    second = ask_anthropic(
        server, messages=[*HELLO, assistant(first["content"]), user([answer])], **body
    )
    assert (second["content"], second["stop_reason"]) == ([text("Rain.")], "end_turn")
    assert "Köln, then." in model.prompts[1].text


@pytest.mark.parametrize(
    ("fields", "thinks", "effort"),
    [
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, False, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True, False),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, True, True),
    ],
)
def test_thinking_and_effort_reach_the_template(server, model, fields, thinks, effort):
    ask_anthropic(server, messages=HELLO, **fields)
    prompt = model.prompts[0].text
    assert ("</think>" not in prompt, "Effort: low" in prompt) == (thinks, effort)


@both_ways
def test_claude_codes_requests_share_their_prefix(server, model, stream):
    def ask(stamp, messages):
        header = f"x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={stamp};"
        rules = text(f"{stream} {PROSE[:1500]}", cache_control={"type": "ephemeral"})
        return ask_anthropic(
            server,
            model="claude-opus-4-6",
            max_tokens=128000,
            system=[text(header), rules],
            messages=messages,
            tools=TOOLS,
            metadata={"user_id": "someone"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            stream=stream,
        )

    history = [*HELLO, {"role": "system", "content": "First reminder."}]
    ask("00000", history)
    history += [assistant("Hello!"), user("More"), {"role": "system", "content": [text("Second.")]}]
    message = ask("fffff", history)
    first, second = model.prompts
    assert "billing" not in second.text
    assert second.text.startswith(first.text)
    assert second.text.index("More") < second.text.index("Second.")
    assert message["usage"]["cache_read_input_tokens"] >= len(first.tokens) - 32
    assert prompt_size(message) == len(second.tokens)


def test_only_the_billing_line_is_dropped_from_a_joined_system_prompt(server, model):
    ask_anthropic(server, system="x-anthropic-billing-header: cch=1;\n\nBe brief.", messages=HELLO)
    ask_anthropic(server, system="Be brief.", messages=HELLO)
    assert model.prompts[0] == model.prompts[1]


@pytest.mark.parametrize(
    ("asked", "answers", "ignored"),
    [("claude-sonnet-4-6", "scripted", "model"), ("claude-haiku-4-5", "claude-haiku-4-5", None)],
)
def test_claudes_names_get_the_default_model_unless_served(server, model, asked, answers, ignored):
    response = server.post(MESSAGES, model=asked, messages=HELLO, max_tokens=0)
    assert (response.json()["model"], response.headers.get(IGNORED)) == (answers, ignored)
    assert (response.json()["content"], response.json()["stop_reason"]) == ([], "max_tokens")


def test_a_thread_is_refused_so_that_the_sdk_goes_on_without_one(server):
    response = server.post(MESSAGES, messages=HELLO, thread={"type": "create"})
    assert response.status_code == 400
    assert response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}


def test_hints_are_named_and_hosted_tools_are_hidden(server, model):
    search = {"type": "web_search_20250305", "name": "web_search"}
    elsewhere = [
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "thinking", "thinking": "", "signature": "theirs"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "error"}},
        text("Nothing found.", citations=None),
    ]
    messages = [*HELLO, assistant(elsewhere), user("Again")]
    thinking = {"type": "enabled", "budget_tokens": 2000}
    response = server.post(MESSAGES, messages=messages, tools=[search, *TOOLS], thinking=thinking)
    assert set(response.headers[IGNORED].split(", ")) == {
        "thinking.budget_tokens",
        "tools.web_search_20250305",
        "messages.content.redacted_thinking",
        "messages.content.server_tool_use",
        "messages.content.web_search_tool_result",
    }
    ask_anthropic(
        server, messages=[*HELLO, assistant("Nothing found."), user("Again")], tools=TOOLS
    )
    assert model.prompts[0] == model.prompts[1]

    forced = {"type": "tool", "name": "web_search"}
    refused = server.post(MESSAGES, messages=HELLO, tools=[search], tool_choice=forced)
    assert "only Anthropic has" in refused.json()["error"]["message"]


def test_results_come_before_the_users_words_and_say_if_they_failed(server, model):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Dry."}}
    found = {"type": "search_result", "source": "wiki", "title": "Köln", "content": [text("Big.")]}
    blocks = [text("Go on"), result([text("No signal"), found], is_error=True), document]
    ask_anthropic(server, messages=[*HELLO, assistant([USE]), user(blocks)], tools=TOOLS)
    assert model.prompts[0].text.endswith(
        "<|start|>tool\nError: No signal\nKöln\nwiki\nBig.<|end|>\n"
        "<|start|>user\nGo on\nNotes\nDry.<|end|>\n<|start|>assistant\n"
    )


def test_images_are_seen_as_in_a_chat_and_in_results(server, model):
    data = saved(noise(40, 40))
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    image = {"type": "image", "source": source}
    body = {"model": "seeing", "messages": [user([image, text("What?")])]}
    ask_anthropic(server, **body, max_tokens=1)
    chat = [user([image_part(data), text("What?")])]
    server.post("/v1/chat/completions", model="seeing", messages=chat, max_tokens=1)
    assert model.prompts[0] == model.prompts[1]
    assert server.post(COUNT, **body).json() == {"input_tokens": len(model.prompts[0].tokens)}

    messages = [*HELLO, assistant([USE]), user([result([image])])]
    ask_anthropic(server, model="seeing", messages=messages, max_tokens=1)
    assert model.prompts[2].text.count("<image>") == model.prompts[0].text.count("<image>") > 0


@pytest.mark.parametrize(
    ("choice", "script", "calls"),
    [
        ({"type": "any"}, call("weather", city="A") + "\n" + call("weather", city="B"), 2),
        ({"type": "tool", "name": "weather"}, call("weather", city="A") * 2, 1),
        ({"type": "auto", "disable_parallel_tool_use": True}, call("weather", city="A") * 2, 1),
        ({"type": "none"}, "No.", 0),
    ],
)
def test_tool_choice(server, model, choice, script, calls):
    model.will_say(script)
    body = {"messages": HELLO, "tools": TOOLS, "tool_choice": choice}
    message = ask_anthropic(server, **body)
    assert [block["type"] for block in message["content"]].count("tool_use") == calls
    assert message["stop_reason"] == ("tool_use" if calls else "end_turn")
    assert server.post(COUNT, **body).json() == {"input_tokens": prompt_size(message)}


@both_ways
@pytest.mark.parametrize(
    ("fields", "reason", "sequence"),
    [
        ({"stop_sequences": ["never", "two"]}, "stop_sequence", "two"),
        ({"max_tokens": 2}, "max_tokens", None),
        ({"model": "short", "max_tokens": 32000}, "model_context_window_exceeded", None),
    ],
)
def test_stop_reasons(server, model, stream, fields, reason, sequence):
    model.will_say("one two " + PROSE[:1000])
    message = ask_anthropic(server, messages=HELLO, stream=stream, **fields)
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)


def test_a_last_assistant_message_is_a_begun_reply(server, model):
    model.will_say(" a river.")
    message = ask_anthropic(server, messages=[*HELLO, assistant("The Rhine is")])
    assert message["content"] == [text(" a river.")]
    assert model.prompts[0].text.endswith("<|start|>assistant\nThe Rhine is")
    ask_anthropic(server, messages=[*HELLO, assistant("")])
    assert model.prompts[1].text.endswith("Hello there<|end|>\n<|start|>assistant\n")


def test_the_older_place_of_the_format_is_enforced_too(server, model):
    schema = {"const": {"city": "Bonn"}}
    form = {"type": "json_schema", "schema": schema}
    message = ask_anthropic(
        server, messages=HELLO, output_format=form, thinking={"type": "disabled"}
    )
    assert message["content"][0]["text"].replace(" ", "") == '{"city":"Bonn"}'


@both_ways
def test_an_overflow_has_the_words_that_claude_code_compacts_on(server, stream):
    body = {"model": "short", "messages": [user(PROSE[:3000])], "tools": TOOLS}
    count = server.post(COUNT, **body).json()["input_tokens"]
    response = server.post(MESSAGES, **body, max_tokens=5, stream=stream)
    message = f"prompt is too long: {count} tokens > 127 maximum"
    assert response.status_code == 400
    assert response.json() == {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": message},
    }


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [], "system": "Hi"}, "messages must be a list of at least one"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text must be"),
        ({"messages": [user([{"type": "audio"}])]}, "has the type 'audio'"),
        ({"messages": [user([{"type": "tool_result"}])]}, "content[0].tool_use_id must be"),
        ({"messages": [user([result({"type": "text"})])]}, "content must be text or a list"),
        ({"messages": [assistant([{"type": "tool_use"}])]}, "content[0].id must be"),
        ({"messages": [user([{"type": "image", "source": "a"}])]}, "source must be an object"),
        (
            {"messages": [user([{"type": "image", "source": {"type": "base64", "data": "?"}}])]},
            "source.data is not valid base64",
        ),
        (
            {"messages": [user([{"type": "document", "source": {"type": "base64", "data": ""}}])]},
            "is a PDF",
        ),
        ({"stop_sequences": [""]}, "stop_sequences must be"),
        ({"tools": [{"input_schema": SCHEMA}]}, "tools[0].name must be"),
        ({"tool_choice": {"type": "any"}}, "tool_choice needs tools"),
    ],
)
def test_a_bad_body_is_refused_by_name(server, fields, words):
    response = server.post(MESSAGES, **{"messages": HELLO} | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
