"""Strict readers of the two protocols' streams, and one conversation in every protocol's words."""

import json

MESSAGES = "/v1/messages"
IGNORED = "X-Inferry-Ignored-Fields"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": SCHEMA}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def anthropic_tool(function):
    fields = {key: value for key, value in function.items() if key != "parameters"}
    return fields | {"input_schema": function["parameters"]}


def function_tool(function):
    return {"type": "function", "function": function}


def named_events(text):
    """Each event must have a name, and that must be its type."""
    events = []
    for frame in text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def gather_message(events):
    """The message that a stream builds, in which each block must close before the next opens."""
    start, *middle, totals, stop = [each for each in events if each["type"] != "ping"]
    kinds = [each["type"] for each in (start, totals, stop)]
    assert kinds == ["message_start", "message_delta", "message_stop"]
    message = start["message"]
    assert (message["content"], message["stop_reason"]) == ([], None)
    block = None
    for event in middle:
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if event["type"] == "content_block_start":
            block = event["content_block"]
            arguments = ""
        elif event["type"] == "content_block_stop":
            if block["type"] == "tool_use" and totals["delta"]["stop_reason"] == "tool_use":
                block["input"] = json.loads(arguments)
            message["content"].append(block)
            block = None
        elif event["delta"]["type"] == "input_json_delta":
            assert block["type"] == "tool_use"
            arguments += event["delta"]["partial_json"]
        else:
            field = event["delta"]["type"].removesuffix("_delta")
            block[field] += event["delta"][field]
    assert block is None
    return message | totals["delta"] | {"usage": totals["usage"]}


def ask_anthropic(server, *, stream=False, **body):
    response = server.post(MESSAGES, **{"max_tokens": 500, "stream": stream} | body)
    assert response.status_code == 200, response.text
    if not stream:
        return response.json()
    assert response.headers["Content-Type"].startswith("text/event-stream")
    return gather_message(named_events(response.text))


def ask_ollama(server, route="chat", *, stream=False, **body):
    """The whole reply. Every line of a stream must be JSON, and only the last one done."""
    response = server.post(f"/api/{route}", **body | ({} if stream else {"stream": False}))
    assert response.status_code == 200, response.text
    if not stream:
        return response.json()
    assert response.headers["Content-Type"] == "application/x-ndjson"
    *lines, last = map(json.loads, response.text.removesuffix("\n").split("\n"))
    assert last["done"]
    whole = last.get("message", last)
    for line in lines:
        assert (line["done"], line["model"]) == (False, last["model"])
        said = line.get("message", line)
        for key in said.keys() & {"content", "response", "thinking", "tool_calls"}:
            whole[key] = whole[key] + said[key] if key in whole else said[key]
        if "logprobs" in line:
            last["logprobs"] = last.get("logprobs", []) + line["logprobs"]
    return last
