"""A model answers a question by calling a plain Python function."""

from typing import Literal

import inferry

TEMPERATURES = {"Paris": 14, "Rome": 21}


def temperature(city: Literal["Paris", "Rome"]) -> str:
    """Gives today's temperature in a city."""
    return f"It is {TEMPERATURES[city]} degrees Celsius in {city}."


with inferry.Session() as session:
    chat = session.text("HuggingFaceTB/SmolLM2-360M-Instruct")
    question = "How warm is it in Rome?"
    # So small a model needs to be held to a single call. A larger one needs no options.
    run = chat.run_tools(
        question,
        [temperature],
        tool_choice="required",
        parallel_tool_calls=False,
        max_rounds=1,
        max_tokens=100,
    )
    for call in run.replies[0].tool_calls:
        print(f"{call.name}({call.arguments})")
    print(run.text)
