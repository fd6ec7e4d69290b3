"""Small published models run tools through the `openai` package, and then stop."""

import json

import pytest

from tests.support.server import serve

SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MOST_STEPS = 4


def function(name, description, argument, meaning):
    properties = {argument: {"type": "string", "description": meaning}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


WEATHER = [
    function("get_city", "Get the city where a user lives.", "user", "The user's name."),
    function("get_weather", "Get the current weather in a city.", "city", "The city's name."),
]
ORDERS = [
    function("find_order", "Find a customer's order number.", "customer", "The customer's name."),
    function("order_status", "Get the status of an order.", "order_number", "The order's number."),
]
RESULTS = {
    "get_city": "Oslo",
    "get_weather": "Snow, -3 degrees",
    "find_order": '{"order_number": "A-7731"}',
    "order_status": '{"status": "shipped"}',
}


def run_loop(server, model, question, tools):
    """The calls that the model makes, and the answer that it ends with."""
    messages = [{"role": "user", "content": question}]
    calls = []
    for _ in range(MOST_STEPS):
        (choice,) = server.openai.chat.completions.create(
            model=model,
            messages=messages,
            tools=tools,
            tool_choice="auto",
            temperature=0,
            max_tokens=150,
        ).choices
        assert "<" not in (choice.message.content or "")
        if choice.finish_reason == "stop":
            return calls, choice.message.content
        assert choice.finish_reason == "tool_calls"
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            calls.append((call.function.name, json.loads(call.function.arguments)))
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": RESULTS[call.function.name]}
            )
    pytest.fail(f"it never stopped calling: {calls}")


@pytest.fixture(scope="module")
def server():
    with serve("--model", SMOLLM2, "--model", GRANITE) as running:
        yield running


@pytest.mark.parametrize("model", [SMOLLM2, GRANITE])
def test_a_call_and_then_an_answer(server, model):
    calls, answer = run_loop(server, model, "What is the weather in Paris?", WEATHER)
    assert calls == [("get_weather", {"city": "Paris"})]
    assert "-3" in answer


def test_a_second_call_that_needs_the_firsts_result(server):
    """The model makes both calls and stops. It is too small to be trusted with the summary."""
    question = "Look up the order number of Bob, and then tell me the status of that order."
    calls, _ = run_loop(server, SMOLLM2, question, ORDERS)
    assert calls == [
        ("find_order", {"customer": "Bob"}),
        ("order_status", {"order_number": "A-7731"}),
    ]
