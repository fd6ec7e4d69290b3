"""A model calls a Python function, and answers from its result."""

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
    messages = [{"role": "user", "content": "How warm is it in Rome?"}]
    reply = chat.generate(messages, tools=[WEATHER], tool_choice="required", max_tokens=100)
    messages.append(reply.message)
    for call in reply.tool_calls:
        city = json.loads(call.arguments)["city"]
        result = f"It is {TEMPERATURES[city]} degrees Celsius in {city}."
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    # A model this small would call the tool again, so the answer must be a sentence.
    print(chat.generate(messages, regex=r"[A-Z][^.\n]+\.", max_tokens=60).text)
