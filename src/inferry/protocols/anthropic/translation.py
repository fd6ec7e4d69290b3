"""From bodies to the requests that the equal chat would make."""

from inferry.core import checks
from inferry.core.chat import Tool, ToolChoice
from inferry.core.errors import InvalidRequestError
from inferry.core.requests import ChatPrompt, Constraint, GenerateRequest, TokenizeRequest
from inferry.core.sampling import NO_LIMIT, Sampling
from inferry.protocols.anthropic.bodies import CountTokensBody, MessagesBody
from inferry.protocols.anthropic.conversation import read_conversation
from inferry.protocols.fields import Json
from inferry.protocols.translation import chat_prompt, read_sampling, schema_constraint

ANTHROPIC_TEMPERATURE = 1.0
SAMPLING_NAMES = {
    "max_tokens": "max_tokens",
    "stop_sequences": "stop",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "seed": "seed",
}


def messages_request(body: MessagesBody, ignored: list[str]) -> GenerateRequest:
    """The names of the hints that cannot be used go into `ignored`."""
    return GenerateRequest(
        prompts=[_prompt(body, ignored)],
        # With no limit of the model's own, a reply that ends early has filled the context.
        sampling=read_sampling(body, SAMPLING_NAMES).over(Sampling(max_tokens=NO_LIMIT)),
        fallback_temperature=ANTHROPIC_TEMPERATURE,
        constraint=_constraint(body),
        tool_choice=_tool_choice(body),
    )


def count_request(body: CountTokensBody, ignored: list[str]) -> TokenizeRequest:
    return TokenizeRequest(_prompt(body, ignored), count_only=True)


def _prompt(body: CountTokensBody, ignored: list[str]) -> ChatPrompt:
    if not body.messages:
        checks.refuse("messages", "a list of at least one message", [])
    tools = _tools(body, ignored)
    if _tool_choice(body).mode == "none":  # The model is not shown them, so they do not count.
        tools = []
    return chat_prompt(read_conversation(body, ignored), tools, _template_variables(body))


def _tools(body: CountTokensBody, ignored: list[str]) -> list[Tool]:
    """The client's own tools. Anthropic runs the others itself, or keeps their schemas."""
    forced_name = _tool_choice(body).name
    tools = []
    for index, tool in enumerate(body.tools):
        if tool.type == "custom":
            name = tool.name or checks.refuse(f"tools[{index}].name", "text", tool.name)
            tools.append(Tool(name, tool.description, tool.input_schema, tool.strict))
        elif forced_name and tool.name == forced_name:
            raise InvalidRequestError(
                f"tool_choice names a tool of the type {tool.type[:40]!r}, which only Anthropic "
                "has; give a tool of your own, with an input_schema",
                param="tool_choice",
            )
        else:
            ignored.append(f"tools.{tool.type}")
    return tools


def _tool_choice(body: CountTokensBody) -> ToolChoice:
    choice = body.tool_choice
    if choice is None:
        return ToolChoice()
    if choice.type == "tool":
        name = choice.name or checks.refuse("tool_choice.name", "a tool's name", choice.name)
        return ToolChoice("required", name, parallel=False)
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "any":
        return ToolChoice("required", parallel=parallel)
    return ToolChoice(choice.type, parallel=parallel)


def _template_variables(body: CountTokensBody) -> Json:
    variables: Json = {}
    if body.thinking:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    # An effort does not turn thinking on, as it does in other protocols.
    if body.output_config.effort and variables.get("enable_thinking") is not False:
        variables["reasoning_effort"] = body.output_config.effort
    return variables | body.chat_template_kwargs


def _constraint(body: MessagesBody) -> Constraint | None:
    if body.output_config.format:
        return schema_constraint("output_config.format", body.output_config.format.schema)
    if body.output_format:
        return schema_constraint("output_format", body.output_format.schema)
    return None
