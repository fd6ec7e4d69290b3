"""From a body to the request that the equal chat would make."""

import re

from inferry.core import checks
from inferry.core.chat import Message, Tool, ToolChoice
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.core.requests import ChatPrompt, GenerateRequest
from inferry.protocols.errors import unsupported, unsupported_type
from inferry.protocols.openai.responses.body import FlatTool, ResponsesBody
from inferry.protocols.openai.responses.items import read_input
from inferry.protocols.openai.translation import format_schema, generate_request
from inferry.protocols.translation import thinking_variables

NEED_STORAGE = (
    "previous_response_id",
    "conversation",
    "prompt",
    "background",
    "context_management",
)
# What a chat and the layers below call a field, and what this API does.
OWN_NAMES = {
    "messages": "input",
    "logprobs": "top_logprobs",
    "reasoning_effort": "reasoning.effort",
}


def responses_request(body: ResponsesBody) -> GenerateRequest:
    for name in NEED_STORAGE:
        if getattr(body, name) not in (None, False, []):
            raise InvalidRequestError(
                f"{name} is not supported, since this server stores no responses. Send the whole "
                "conversation as input, with the output of earlier responses",
                param=name,
            )
    for name, own in OWN_NAMES.items():
        if getattr(body, name):
            raise InvalidRequestError(f"this route takes {own}, not a chat's {name}", param=name)
    if body.n != 1:
        raise unsupported("n", "an n other than 1")
    instructions = [Message("system", body.instructions)] if body.instructions else []
    messages = instructions + read_input(body.input)
    tools, choice = _tools_and_choice(body)
    variables = thinking_variables(body.reasoning.effort) | (body.chat_template_kwargs or {})
    alternatives = checks.integer("top_logprobs", body.top_logprobs, 0)
    with_logprobs = alternatives or "message.output_text.logprobs" in (body.include or [])
    form = body.text.format
    schema = form and format_schema(form.type, form.schema, "text.format.schema")
    prompt = ChatPrompt(
        messages, tools, variables, body.add_generation_prompt, body.continue_final_message
    )
    return generate_request(
        body,
        {"text.format": ("json_schema", schema)},
        prompts=[prompt],
        logprobs=alternatives if with_logprobs else None,
        tool_choice=choice,
    )


def use_own_names(error: InferryError) -> None:
    """Rewrites an error that names a field as a chat does."""
    if error.param in OWN_NAMES:
        name = OWN_NAMES[error.param]
        error.args = (re.sub(rf"^{error.param}\b", name, str(error)),)
        error.param = name


def _tools_and_choice(body: ResponsesBody) -> tuple[list[Tool], ToolChoice]:
    tools = [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools or [])]
    choice = body.tool_choice
    parallel = body.parallel_tool_calls
    if isinstance(choice, str):
        return tools, ToolChoice(choice, parallel=parallel)
    if choice.type == "function":
        name = choice.name or checks.refuse("tool_choice.name", "a tool's name", choice.name)
        return tools, ToolChoice("required", name, parallel=False)
    if choice.type != "allowed_tools":
        raise unsupported_type("tool_choice", choice.type)
    known = dict.fromkeys(tool.name for tool in tools)
    allowed = set()
    for index, tool in enumerate(choice.tools):
        place = f"tool_choice.tools[{index}]"
        allowed.add(checks.one_of(f"{place}.name", _read_tool(tool, place).name, known))
    shown = [tool for tool in tools if tool.name in allowed]
    return shown, ToolChoice(choice.mode, parallel=parallel)


def _read_tool(tool: FlatTool, place: str) -> Tool:
    if tool.type != "function":
        raise unsupported_type(place, tool.type)
    for field in ("defer_loading", "output_schema"):
        if getattr(tool, field):
            raise unsupported(f"{place}.{field}")
    name = tool.name or checks.refuse(f"{place}.name", "the function's name", tool.name)
    return Tool(name, tool.description, tool.parameters, tool.strict)
