"""From a body to the request that the equal chat would make."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from inferry.core import checks
from inferry.core.chat import Message
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.core.requests import ChatPrompt, GenerateRequest
from inferry.protocols.errors import unsupported
from inferry.protocols.openai.responses.body import FlatTool, PlacedItem, ResponsesBody
from inferry.protocols.openai.responses.items import ignored_places, read_items
from inferry.protocols.openai.responses.tools import Toolbox
from inferry.protocols.openai.translation import format_schema, generate_request
from inferry.protocols.translation import thinking_variables

# The fields that we lack, and what to do without each.
ALTERNATIVES = {
    "conversation": "send previous_response_id, or the whole conversation as input",
    "prompt": "send its text as instructions",
    "background": "stream the response, or send it in a batch",
    "context_management": "shorten the input",
}
# What a chat and the layers below call a field, and what this API does.
OWN_NAMES = {
    "messages": "input",
    "logprobs": "top_logprobs",
    "reasoning_effort": "reasoning.effort",
}


class Translation(NamedTuple):
    """What a body asks of a model."""

    request: GenerateRequest
    prompt: ChatPrompt  # The request's only one.
    toolbox: Toolbox
    ignored: list[str]  # The places in the body of what has no effect.


def refuse_unsupported(body: ResponsesBody) -> None:
    for name, alternative in ALTERNATIVES.items():
        if getattr(body, name) not in (None, False, []):
            raise InvalidRequestError(f"{name} is not supported; {alternative}", param=name)
    for name, own in OWN_NAMES.items():
        if getattr(body, name):
            raise InvalidRequestError(f"this route takes {own}, not a chat's {name}", param=name)
    if body.n != 1:
        raise unsupported("n", "an n other than 1")


def translate(body: ResponsesBody, items: list[PlacedItem]) -> Translation:
    """`items` are the whole conversation, with whatever the body refers to."""
    instructions = [Message("system", body.instructions)] if body.instructions else []
    messages = instructions + read_items(items)
    toolbox = Toolbox(_placed_tools(body, items))
    tools, choice = toolbox.select(body.tool_choice, body.parallel_tool_calls)
    variables = thinking_variables(body.reasoning.effort) | (body.chat_template_kwargs or {})
    alternatives = checks.integer("top_logprobs", body.top_logprobs, 0)
    with_logprobs = alternatives or "message.output_text.logprobs" in (body.include or [])
    form = body.text.format
    schema = form and format_schema(form.type, form.schema, "text.format.schema")
    prompt = ChatPrompt(
        messages,
        [] if body.tool_choice == "none" else tools,
        variables,
        body.add_generation_prompt,
        body.continue_final_message,
    )
    request = generate_request(
        body,
        {"text.format": ("json_schema", schema)},
        prompts=[prompt],
        logprobs=alternatives if with_logprobs else None,
        tool_choice=choice,
    )
    return Translation(request, prompt, toolbox, [*toolbox.ignored, *ignored_places(items)])


def use_own_names(error: InferryError) -> None:
    """Rewrites an error that names a field as a chat does."""
    if error.param in OWN_NAMES:
        name = OWN_NAMES[error.param]
        error.args = (re.sub(rf"^{error.param}\b", name, str(error)),)
        error.param = name


def _placed_tools(body: ResponsesBody, items: list[PlacedItem]) -> Iterator[tuple[str, FlatTool]]:
    for index, tool in enumerate(body.tools or []):
        yield f"tools[{index}]", tool
    for place, item in items:
        if item.kind == "additional_tools":
            for index, tool in enumerate(item.tools):
                yield f"{place}.tools[{index}]", tool
