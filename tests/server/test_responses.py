"""The Responses API, driven by OpenAI's SDK and compared with chat."""

import json
import os
import re
import signal
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import (
    ENDLESS,
    HELLO,
    data_uri,
    eventually,
    image_part,
    noise,
    saved,
    specification,
    tool,
    twins,
)
from tests.support.scripted import ScriptedServer
from tests.support.server import inferry, serve

RESPONSES, CHAT = "/v1/responses", "/v1/chat/completions"
IMAGE = saved(noise(80, 50))
CHAT_TOOLS = [tool(name, {"on": {"type": "boolean"}}) for name in ("lamp", "fan")]
TOOLS = [{"type": "function", **each["function"]} for each in CHAT_TOOLS]
NO_THINKING = {"reasoning": {"effort": "none"}}
SCORED = {"include": ["message.output_text.logprobs"]}
THOUGHT = ["<think>", "\nTwo things, then.\n", "</think>"]
CALLS = '\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>\n<tool_call>\n'
CALLS += '{"name": "fan", "arguments": {"on": false}}\n</tool_call>'
# An item's events, without their prefix and with each run of deltas as one.
ORDERS = {
    kind: ["output_item.added", *inner, "output_item.done"]
    for kind, inner in {
        "function_call": ["function_call_arguments.delta", "function_call_arguments.done"],
        **{
            kind: ["content_part.added", f"{part}.delta", f"{part}.done", "content_part.done"]
            for kind, part in (("message", "output_text"), ("reasoning", "reasoning_text"))
        },
    }.items()
}


class Switch(pydantic.BaseModel):
    room: Literal["hall", "attic"]
    on: bool


@pytest.fixture(scope="module")
def host():
    with ScriptedServer(files={"/a.png": lambda handler: handler.reply(200, IMAGE)}) as running:
        yield running.address


@pytest.fixture(scope="module")
def special(tmp_path_factory, seeing, host):
    """Its first model thinks, speaks and makes two calls, whatever it is asked."""
    script = [*THOUGHT, "On it, Zoë!", "<tool_call>", CALLS]
    folder = twins.save_scripted(tmp_path_factory.mktemp("agent"), script)
    models = ["-m", f"agent={folder}", "-m", f"seeing={seeing}"]
    with serve(*models, "--allow-image-host", host) as running:
        yield running


def respond(server, **body):
    response = server.post(RESPONSES, **{"input": "Hello there"} | body)
    assert response.status_code == 200, response.text
    assert "X-Inferry-Ignored-Fields" not in response.headers
    return response.json()


def read_events(lines):
    events, name = [], None
    for line in lines:
        if line.startswith("event: "):
            name = line[7:]
        elif line.startswith("data: "):
            events.append(json.loads(line[6:]))
            assert events[-1]["type"] == name
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def stream(server, **body):
    body = {"input": "Hello there", "stream": True} | body
    return read_events(server.post(RESPONSES, **body).raise_for_status().text.splitlines())


def check_stream(events):
    """The events are in order, and build the last one's response."""
    response = events[-1]["response"]
    names = [
        event["type"].removeprefix("response.") for event in events if event["type"] != "error"
    ]
    names = [name for at, name in enumerate(names) if name != names[at - 1] or "delta" not in name]
    inner = [name for item in response["output"] for name in ORDERS[item["type"]]]
    assert names == ["created", "in_progress", *inner, response["status"]]
    for index, item in enumerate(response["output"]):
        added, *own, done = [event for event in events if event.get("output_index") == index]
        assert (added["item"]["status"], done["item"]) == ("in_progress", item)
        assert {event["item_id"] for event in own} == {item["id"]}
        part = item["content"][0] if "content" in item else {"text": item["arguments"]}
        deltas = [event for event in own if "delta" in event]
        assert "".join(event["delta"] for event in deltas) == part["text"]
        scores = [entry for event in deltas for entry in event.get("logprobs", [])]
        assert scores == part.get("logprobs", [])
    return response


def anonymous(response):
    """Without what differs between two jobs."""
    text = re.sub(r"\b(resp-|msg_|rs_|fc_|call_)[0-9a-f]{24,}", r"\1", json.dumps(response))
    usage = response["usage"] | {"input_tokens_details": None}
    return json.loads(text) | {"created_at": None, "usage": usage}


def assert_same_as_chat(server, body, chat_body):
    """Equal log probabilities show that the prompts were equal too."""
    shared = {"seed": 3, "top_k": 40, "top_logprobs": 2, "ignore_eos": True}
    reply = respond(server, max_output_tokens=6, **shared, **body)
    chat = server.post(CHAT, max_tokens=6, logprobs=True, **shared, **chat_body).json()
    (part,), (choice,) = reply["output"][0]["content"], chat["choices"]
    assert (part["text"], len(part["logprobs"])) == (choice["message"]["content"], 6)
    assert part["logprobs"] == choice["logprobs"]["content"]
    assert reply["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]


def text_part(text, kind="input_text"):
    return {"type": kind, "text": text}


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_every_spelling_of_a_conversation_gives_chats_tokens(server):
    assert_same_as_chat(server, {"input": "Hello there"}, {"messages": HELLO})
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    for option in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        assert_same_as_chat(server, {"input": begun} | option, {"messages": begun} | option)
    call = {"type": "function_call", "name": "lamp", "arguments": '{"on": true}'}
    items = [
        {"type": "message", "role": "developer", "content": [text_part("No lists.")]},
        *HELLO,
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "assistant", "content": "Well."},
        *saying(text_part("Lights"), text_part("on")),
        {"type": "reasoning", "summary": [text_part("Easy.", "summary_text")]},
        {"role": "assistant", "content": [text_part("Yes.", "output_text")], "phase": None},
        call | {"call_id": "a"},
        call | {"call_id": "b"},
        {"type": "function_call_output", "call_id": "a", "output": "done"},
        {"type": "function_call_output", "call_id": "b", "output": [text_part("too")]},
    ]
    function = {"name": "lamp", "arguments": call["arguments"]}
    calls = [{"id": each, "function": function} for each in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "No lists."},
        *HELLO,
        {"role": "assistant", "refusal": "No."},
        {"role": "assistant", "content": "Well."},
        *saying(text_part("Lights", "text"), text_part("on", "text")),
        {"role": "assistant", "content": "Yes.", "reasoning": "Easy.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "done"},
        {"role": "tool", "tool_call_id": "b", "content": "too"},
    ]
    assert_same_as_chat(
        server,
        {"instructions": "Be brief.", "input": items, "tools": TOOLS, **NO_THINKING},
        {"messages": messages, "tools": CHAT_TOOLS, "reasoning_effort": "none"},
    )


def test_images_inline_linked_and_from_a_tool(special, server, host):
    link = {"type": "input_image", "image_url": f"http://{host}/a.png"}
    for part in (link, link | {"image_url": data_uri(IMAGE)}):
        for detail in ("auto", "low"):
            chat = {"messages": saying(image_part(IMAGE, detail=detail))}
            assert_same_as_chat(special, {"input": saying(part | {"detail": detail})}, chat)
    first = respond(special, input=saying(link), max_output_tokens=1)
    (listed,) = special.get(f"{RESPONSES}/{first['id']}/input_items")["data"]
    assert listed["content"][0]["image_url"].partition(",")[2] == data_uri(IMAGE).partition(",")[2]
    result = {"type": "function_call_output", "call_id": "a", "output": [link]}
    message = {"role": "tool", "tool_call_id": "a", "content": [image_part(IMAGE)]}
    assert_same_as_chat(special, {"input": [result]}, {"messages": [message]})
    for url in (f"http://{host}/missing.png", data_uri(b"words")):
        given = saying(link | {"image_url": url})
        error = special.post(RESPONSES, instructions="Look.", input=given).json()["error"]
        assert "input[0].content[0]" in error["message"]
    assert "--allow-image-host" in server.post(RESPONSES, input=saying(link)).text


def test_a_stream_ends_with_the_whole_reply_which_repeats_its_request(server):
    given = {"temperature": 0.5, "max_output_tokens": 9, "metadata": {"a": "b"}, "top_logprobs": 1}
    body = given | {"input": "Count. " * 40, "seed": 1, "ignore_eos": True, "store": False}
    body |= dict.fromkeys(["previous_response_id", "tools", "text", "reasoning", "include"])
    first, second = respond(server, **body), check_stream(stream(server, **body))
    assert anonymous(first) == anonymous(second)
    assert {name: first[name] for name in [*given, "top_p"]} == given | {"top_p": None}
    assert (first["status"], first["output"][0]["status"]) == ("incomplete", "incomplete")
    assert first["incomplete_details"] == {"reason": "max_output_tokens"}
    usage = second["usage"]
    assert usage["total_tokens"] == usage["input_tokens"] + 9
    assert usage["input_tokens_details"]["cached_tokens"] >= 64
    assert sum(usage["input_tokens_details"].values()) == usage["input_tokens"]


def test_reasoning_text_and_two_calls_go_back_as_input(special):
    body = {"tools": TOOLS, **SCORED}
    whole = respond(special, **body)
    assert anonymous(check_stream(stream(special, **body))) == anonymous(whole)
    thought, message, *calls = whole["output"]
    assert thought["content"] == [text_part("Two things, then.", "reasoning_text")]
    (part,) = message["content"]
    spelled = bytes(byte for entry in part["logprobs"] for byte in entry["bytes"])
    assert part["text"] == spelled.decode() == "On it, Zoë!"
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == [
        ("lamp", {"on": True}),
        ("fan", {"on": False}),
    ]
    assert {item["status"] for item in [whole, *whole["output"]]} == {"completed"}
    chat = special.post(CHAT, messages=HELLO, tools=CHAT_TOOLS, logprobs=True).json()["choices"][0]
    tokens = [entry["token"] for entry in chat["logprobs"]["content"]]
    thinking = tokens.index("</think>") + 1
    assert whole["usage"]["output_tokens_details"] == {"reasoning_tokens": thinking}

    with special.openai.responses.stream(model="agent", input=HELLO, tools=TOOLS) as events:
        output = events.get_final_response().output
    again = special.openai.responses.create(
        model="agent", input=[*HELLO, *output], tools=TOOLS, parallel_tool_calls=False
    )
    assert [item.type for item in again.output] == ["reasoning", "message", "function_call"]
    as_chat = special.post("/tokenize", messages=[*HELLO, chat["message"]], tools=CHAT_TOOLS).json()
    for item, call in zip(calls, chat["message"]["tool_calls"], strict=True):
        item["call_id"] = call["id"]
    fed = respond(special, input=[*HELLO, *whole["output"]], tools=TOOLS)
    assert fed["usage"]["input_tokens"] == len(as_chat["tokens"])

    for limit, kind in ((3, "reasoning"), (len(tokens) - 6, "function_call")):
        cut = check_stream(stream(special, tools=TOOLS, max_output_tokens=limit))
        assert (cut["output"][-1]["type"], cut["output"][-1]["status"]) == (kind, "incomplete")
        assert cut["usage"]["output_tokens_details"]["reasoning_tokens"] == min(limit, thinking)


@pytest.mark.parametrize("drafts", [False, True])
def test_reasoning_tokens_are_counted_where_one_step_gives_many(server, drafts):
    options = {"chat_template_kwargs": {"enable_thinking": True}, "drafts": drafts, **SCORED}
    end = twins.make_tokenizer().convert_tokens_to_ids("</think>")
    reply = respond(server, guided_choice=["It is so."], logit_bias={end: 100}, **options)
    (part,), usage = reply["output"][-1]["content"], reply["usage"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"] == "It is so."
    assert usage["output_tokens_details"]["reasoning_tokens"] == 1


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("none", []),
        ({"type": "function", "name": "fan"}, ["fan"]),
        *(
            ({"type": "allowed_tools", "mode": "required", "tools": [allowed]}, [allowed["name"]])
            for allowed in ({"type": "function", "name": name} for name in ("lamp", "fan"))
        ),
    ],
)
def test_tool_choice(server, choice, names):
    options = {"parallel_tool_calls": False, "max_output_tokens": 80, "seed": 0, **NO_THINKING}
    reply = respond(server, tools=TOOLS, tool_choice=choice, **options)
    assert [item["name"] for item in reply["output"] if "name" in item] == names
    assert reply["tool_choice"] == choice


def test_the_sdk_parses_text_and_calls(server):
    responses, options = server.openai.responses, {"model": "tiny", "input": "Hi", **NO_THINKING}
    assert isinstance(responses.parse(text_format=Switch, **options).output_parsed, Switch)
    with responses.stream(text_format=Switch, **options) as events:
        assert isinstance(events.get_final_response().output_parsed, Switch)
    tools = [openai.pydantic_function_tool(Switch)]
    reply = responses.parse(
        tools=tools, tool_choice="required", parallel_tool_calls=False, **options
    )
    assert isinstance(reply.output[0].parsed_arguments, Switch)
    bias = {"logit_bias": {twins.make_tokenizer().convert_tokens_to_ids("}"): 100}}
    reply = responses.create(text={"format": {"type": "json_object"}}, extra_body=bias, **options)
    assert reply.output_text == "{}"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
        ({"messages": HELLO}, "messages"),
        ({"logprobs": True}, "logprobs"),
        ({"reasoning_effort": "none"}, "reasoning_effort"),
        ({"input": [HELLO[0] | {"tool_calls": [{"id": "a"}]}]}, "input[0].tool_calls"),
        ({"input": [HELLO[0] | {"reasoning_content": "a"}]}, "input[0].reasoning_content"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
        ({"top_logprobs": 1000}, "top_logprobs"),
        ({"include": ["everything"]}, "include[0]"),
        ({"reasoning": {"effort": "hihg"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}},
            "text.format",
        ),
        ({"tools": [{"type": "custom"}]}, "tools[0].name"),
        ({"tools": [{"type": "namespace", "name": "a" * 300, "tools": TOOLS}]}, "tools[0].name"),
        ({"tools": CHAT_TOOLS}, "tools[0].name"),
        (
            {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "mcp"}]}]},
            "tools[0].tools[0]",
        ),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
        ({"input": [], "instructions": "Hi"}, "input"),
        ({"input": HELLO * 8193}, "input"),
        ({"input": [*HELLO, {"type": "item_reference", "id": "a"}]}, "input[1]"),
        ({"input": [*HELLO, {"id": "a"}]}, "input[1]"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"input": saying({"type": "input_file", "file_id": "a"})}, "input[0].content[0]"),
        ({"input": saying({"type": "input_image", "file_id": "a"})}, "input[0].content[0].file_id"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(server, fields, param):
    for streamed in (False, True):
        response = server.post(RESPONSES, **{"input": "Hi", "stream": streamed} | fields)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, param)
        assert param in error["message"]


def test_an_effort_is_named_for_a_model_that_does_not_think(special):
    options = {"model": "seeing", "max_tokens": 1}
    for path, body, name in (
        (RESPONSES, {"input": "Hi", "reasoning": {"effort": "high"}}, "reasoning.effort"),
        (CHAT, {"messages": HELLO, "reasoning_effort": "high", "stream": True}, "reasoning_effort"),
    ):
        response = special.post(path, **options, **body).raise_for_status()
        assert response.headers["X-Inferry-Ignored-Fields"] == name


def test_an_overflow_is_a_400_or_a_stream_that_fails(special):
    long = {"input": "Hi there. " * 2000}
    error = special.post(RESPONSES, **long).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    *opening, raised, failed = stream(special, **long)
    assert [event["type"] for event in opening] == ["response.created", "response.in_progress"]
    assert (raised["error"], failed["type"]) == (error, "response.failed")
    assert failed["response"]["error"] == {"code": error["code"], "message": error["message"]}
    assert special.post(f"{RESPONSES}/input_tokens", **long).json()["input_tokens"] > 2048


def interrupted(server, interrupt, job_id):
    """The events of an endless stream, which is interrupted after its first text."""
    body, lines = {"input": "Hi", "stream": True, "seed": 0, **ENDLESS, **NO_THINKING}, []
    with server.http.stream("POST", RESPONSES, json=body, headers={"X-Request-Id": job_id}) as sent:
        for line in sent.iter_lines():
            if line.endswith("output_text.delta") and interrupt:
                interrupt, _ = None, interrupt()
            lines.append(line)
    return read_events(lines)


def test_a_cancelled_job_keeps_its_text_and_a_client_that_leaves_cancels(server):
    reply = check_stream(interrupted(server, lambda: server.post("/v1/jobs/mine/cancel"), "mine"))
    assert (reply["id"], reply["status"], reply["stop_reason"]) == (
        "mine",
        "completed",
        "cancelled",
    )
    assert reply["output"][0]["status"] == "incomplete"
    with server.send(RESPONSES, "leaver", input="Hi", stream=True, **ENDLESS):
        eventually(lambda: server.job_state("leaver") == "decode")
    eventually(lambda: re.search("id=leaver .*job=cancelled", server.log))


def test_replies_and_events_fit_openais_specification(server, special):
    form = {"type": "json_schema", "name": "n", "schema": {"enum": [7]}}
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": TOOLS}
    for events in (
        stream(special, tools=TOOLS, tool_choice=allowed, top_logprobs=1),
        stream(server, text={"format": form}, instructions="Hi", **NO_THINKING),
        stream(server, max_output_tokens=0),
    ):
        validate(events)
    specification.validate(respond(server, max_output_tokens=2, **SCORED), "Response")


def validate(events):
    """Of a run of deltas, the last will do."""
    for event, after in zip(events, [*events[1:], {}], strict=True):
        if event["type"] != after.get("type"):
            specification.validate(event, "ResponseStreamEvent")


def test_a_killed_worker_fails_the_stream(special):
    def kill():
        workers = special.get("/v1/system")["workers"]
        os.kill(next(each["pid"] for each in workers if each["model"] == "agent"), signal.SIGKILL)

    events = interrupted(special, kill, "doomed")
    reply = check_stream(events)
    assert (events[-2]["type"], events[-2]["code"]) == ("error", "worker_crashed")
    assert (reply["status"], reply["output"][-1]["status"]) == ("failed", "incomplete")
    assert "SIGKILL" in reply["error"]["message"]
    validate(events)


def test_a_batch_row_and_the_reference(server, tiny, tmp_path):
    body = {"model": "tiny", "input": "Hello there", "max_output_tokens": 5, "seed": 4}
    hints = {"seed": -1, "max_tokens": -1, "reasoning_effort": "low", "verbosity": "low"}
    rows = {
        "plain": (RESPONSES, body),
        "hinted": (CHAT, {"messages": HELLO, "logit_bias": {twins.END: 100}} | hints),
        "stored": (RESPONSES, body | {"store": True}),
    }
    lines = [
        json.dumps({"custom_id": name, "method": "POST", "url": url, "body": given})
        for name, (url, given) in rows.items()
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    files = [tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
    inferry("batch", *files, "-m", f"tiny={tiny}", "--quant", "f32")
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    results = {record["custom_id"]: record["response"]["body"] for record in records}
    assert anonymous(results["plain"]) == anonymous(respond(server, store=False, **body))
    assert results["hinted"]["choices"][0]["finish_reason"] == "stop"
    assert results["stored"]["error"]["param"] == "store"
    assert RESPONSES in server.get("/openapi.json")["paths"]
    assert "max_output_tokens" in server.http.get("/docs").text
