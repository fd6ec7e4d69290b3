"""A model turns a question into tool calls, which a grammar holds to their schema."""

import json

import inferry

TEMPERATURES = {"Paris": 14, "Rome": 21}
WEATHER = {
    "type": "function",
    "function": {
        "name": "temperature",
        "description": "Today's temperature in a city, in degrees Celsius",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": list(TEMPERATURES)}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}

with inferry.Session() as session:
    chat = session.text("HuggingFaceTB/SmolLM2-360M-Instruct")
    question = "How warm is it in Rome?"
    reply = chat.generate(question, tools=[WEATHER], tool_choice="required", max_tokens=100)
    for call in reply.tool_calls:
        city = json.loads(call.arguments)["city"]
        print(f"{call.name}({city!r}) = {TEMPERATURES[city]}")
