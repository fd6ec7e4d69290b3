"""What must hold whichever protocol asks."""

import json
import os
import signal

import httpx
import pytest

from inferry.protocols.anthropic.protocol import Anthropic
from inferry.protocols.ollama.protocol import Ollama
from tests.server.protocols.askers import AnthropicAsker, OllamaAsker
from tests.server.protocols.wire import (
    MESSAGES,
    WEATHER,
    anthropic_tool,
    ask_anthropic,
    ask_ollama,
    assistant,
    function_tool,
    user,
)
from tests.support import HELLO, eventually


def ask_in_every_protocol(server, *, max_tokens, **sampling):
    """The text of each one's reply to a conversation with thinking, two calls and their results."""
    system = "Be brief."
    question = user("Köln or Bonn?")
    thinking = "I need both."
    cases = [("a1", {"city": "Köln"}, "Rain"), ("b2", {"city": "Bonn"}, "Sun")]

    calls = [
        {"id": key, "function": {"name": "weather", "arguments": json.dumps(arguments)}}
        for key, arguments, _ in cases
    ]
    messages = [
        {"role": "system", "content": system},
        question,
        assistant("One moment.") | {"reasoning_content": thinking, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": key, "content": said} for key, _, said in cases),
    ]
    body = {"messages": messages, "tools": [function_tool(WEATHER)], "max_tokens": max_tokens}
    chat = server.post("/v1/chat/completions", **body, **sampling).json()

    items = [
        question,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thinking}]},
        assistant("One moment."),
        *({"type": "function_call", "call_id": each["id"]} | each["function"] for each in calls),
        *(
            {"type": "function_call_output", "call_id": key, "output": said}
            for key, _, said in cases
        ),
    ]
    tools = [{"type": "function", "strict": False, **WEATHER}]
    body = {"instructions": system, "input": items, "tools": tools, "max_output_tokens": max_tokens}
    response = server.post("/v1/responses", **body, **sampling).json()

    blocks = [
        {"type": "thinking", "thinking": thinking, "signature": ""},
        {"type": "text", "text": "One moment."},
        *({"type": "tool_use", "id": key, "name": "weather", "input": a} for key, a, _ in cases),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": key, "content": said} for key, _, said in cases
    ]
    body = {"messages": [question, assistant(blocks), user(results)], "max_tokens": max_tokens}
    message = ask_anthropic(
        server, system=system, tools=[anthropic_tool(WEATHER)], **body, **sampling
    )

    calls = [{"function": {"name": "weather", "arguments": arguments}} for _, arguments, _ in cases]
    messages[2:] = [
        assistant("One moment.") | {"thinking": thinking, "tool_calls": calls},
        *({"role": "tool", "tool_name": "weather", "content": said} for _, _, said in cases),
    ]
    options = {"num_predict": max_tokens, **sampling}
    reply = ask_ollama(server, messages=messages, tools=[function_tool(WEATHER)], options=options)
    return [
        chat["choices"][0]["message"]["content"],
        response["output"][-1]["content"][0]["text"],
        message["content"][-1]["text"],
        reply["message"]["content"],
    ]


def test_one_conversation_gives_the_same_tokens(server, model):
    assert ask_in_every_protocol(server, max_tokens=20) == ["Hello!"] * 4
    assert len(model.prompts) == 4
    assert all(prompt.tokens == model.prompts[0].tokens for prompt in model.prompts)
    for words in ("Be brief.", "The weather in a city.", "I need both.", '"Bonn"', "Rain", "Sun"):
        assert words in model.prompts[0].text


def test_a_models_own_sampled_reply_is_the_same(own_logits_server):
    sampling = {"temperature": 0.9, "top_k": 30, "top_p": 0.95, "seed": 7}
    first, *others = ask_in_every_protocol(own_logits_server, max_tokens=24, **sampling)
    assert len(first) > 20
    assert others == [first] * 3


def test_a_seed_of_minus_one_is_random(own_logits_server):
    replies = [
        ask_in_every_protocol(own_logits_server, max_tokens=24, temperature=1, seed=-1)
        for _ in range(2)
    ]
    assert all(first != second for first, second in zip(*replies, strict=True))


ROUTES = [
    (asker, route)
    for asker, protocol in ((AnthropicAsker(), Anthropic), (OllamaAsker(), Ollama))
    for route in protocol.routes
]


@pytest.mark.parametrize(("asker", "route"), ROUTES, ids=[route.path for _, route in ROUTES])
def test_every_route_is_guarded_counted_and_described(server, asker, route):
    def refusal(**parts):
        response = server.http.request(route.method, route.path, **parts)
        assert asker.error(response.json())
        return response.status_code

    assert refusal(headers={"Authorization": "Bearer wrong"}) == 401
    assert refusal(headers={"Host": "rebound.example"}) == 403
    assert refusal(headers={"Origin": "https://page.example"}) == 403
    if route.body:
        assert refusal(content=b" " * 200001) == 413
        assert refusal(content=b"{") == 400
        assert refusal(json={"model": "absent", "messages": HELLO, "prompt": "Hi"}) == 404
    assert f'route="{route.path}",status="401"' in server.http.get("/metrics").text
    assert f"{route.method} {route.path}" in server.http.get("/docs").text


def test_anthropics_key_comes_in_either_header(server):
    def ask(**headers):
        url = f"{server.url}{MESSAGES}/count_tokens?beta=true"
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return httpx.post(url, json={"messages": HELLO}, headers=named, trust_env=False, timeout=60)

    assert ask(x_api_key="secret").status_code == 200
    assert ask(x_api_key="placeholder", authorization="Bearer secret").status_code == 200
    assert ask(x_api_key="wrong").json()["error"]["type"] == "authentication_error"
    assert server.post(f"{MESSAGES}/batches").json()["error"]["type"] == "not_found_error"


def endless(model, asker):
    model.will_say("la " * 50000)
    return asker.body(max_tokens=-1) | {"stream": True}


def test_requests_with_one_id_both_run_and_are_cancelled(server, model, asker):
    request = {"json": endless(model, asker), "headers": {"X-Request-Id": "twin"}}
    with (
        server.http.stream("POST", asker.path, **request) as first,
        server.http.stream("POST", asker.path, **request) as second,
    ):
        ids = [each.headers["X-Request-Id"] for each in (first, second)]
        eventually(lambda: [server.job_state(each) for each in ids] == ["decode"] * 2)
        server.post(f"/v1/jobs/{ids[1]}/cancel").raise_for_status()
        last = asker.events(second.read().decode())[-1]
        assert last.get("done") or last["type"] == "message_stop"
        assert server.job_state(ids[0]) == "decode"
    eventually(lambda: not server.get("/v1/jobs")["data"])  # Its client has left.


def test_a_crash_ends_each_stream_with_its_protocols_error(server, model):
    one, other = AnthropicAsker(), OllamaAsker()
    with (
        server.http.stream("POST", one.path, json=endless(model, one)) as first,
        server.http.stream("POST", other.path, json=endless(model, other)) as second,
    ):
        workers = {each["model"]: each for each in server.get("/v1/system")["workers"]}
        os.kill(workers["scripted"]["pid"], signal.SIGKILL)
        for asker, response in ((one, first), (other, second)):
            assert "SIGKILL" in asker.error(asker.events(response.read().decode())[-1])
