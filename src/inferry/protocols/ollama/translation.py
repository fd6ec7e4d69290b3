"""From bodies to the requests that the equal chat, completion or embedding would make."""

import re

import msgspec

from inferry.core import checks, tasks
from inferry.core.chat import ImageInput, Message, Role, ToolCall
from inferry.core.errors import InvalidRequestError
from inferry.core.requests import (
    ChatPrompt,
    Constraint,
    GenerateRequest,
    InfillPrompt,
    PipelineRequest,
    Prompt,
    TextPrompt,
)
from inferry.core.sampling import NO_LIMIT, OLLAMA_NAMES, Sampling
from inferry.protocols.errors import unsupported
from inferry.protocols.fields import Json
from inferry.protocols.ollama import bodies
from inferry.protocols.ollama.durations import read_keep_alive
from inferry.protocols.translation import (
    ANY_OBJECT,
    as_json,
    chat_prompt,
    read_base64,
    read_sampling,
    read_tools,
    schema_constraint,
    thinking_variables,
)

OLLAMA_TEMPERATURE = 0.8
OLLAMA_REPEAT_LAST_N = 64
ROLES: dict[str, Role] = {role: role for role in ("system", "user", "assistant", "tool")}
# Editors send this Go template to have their prompt taken as it is.
PROMPT_ALONE = re.compile(r"{{ ?\.Prompt ?}}")


def chat_request(body: bodies.OllamaChatBody) -> GenerateRequest:
    messages = [_message(each, index) for index, each in enumerate(body.messages)]
    return _request(body, chat_prompt(messages, read_tools(body.tools), _thinking(body.think)))


def generate_request(body: bodies.OllamaGenerateBody) -> GenerateRequest:
    return _request(body, _generate_prompt(body))


def embedding_request(
    body: bodies.OllamaRunBody, texts: list[str], parameters: Json
) -> PipelineRequest:
    checked = checks.record("", parameters, tasks.FeatureExtraction)
    return PipelineRequest(checked, [*texts], read_keep_alive(body.keep_alive))


def _request(body: bodies.OllamaReplyBody, prompt: Prompt) -> GenerateRequest:
    alternatives = checks.integer("top_logprobs", body.top_logprobs, 0)
    return GenerateRequest(
        prompts=[prompt],
        sampling=_sampling(body.options),
        fallback_temperature=OLLAMA_TEMPERATURE,
        logprobs=alternatives if body.logprobs else None,
        constraint=_constraint(body.format),
        keep_alive=read_keep_alive(body.keep_alive),
    )


def _generate_prompt(body: bodies.OllamaGenerateBody) -> Prompt:
    if body.context:
        raise InvalidRequestError(
            "context is not supported; send the earlier turns to /api/chat", param="context"
        )
    if body.template and not PROMPT_ALONE.fullmatch(body.template):
        raise InvalidRequestError(
            "template is not supported; send the finished prompt, with raw set", param="template"
        )
    if body.suffix or body.raw or body.template:
        for name in ("system", "images"):
            if getattr(body, name):
                raise unsupported(name, f"{name} with raw, suffix or template")
        return InfillPrompt(body.prompt, body.suffix) if body.suffix else TextPrompt(body.prompt)
    messages = [Message("system", body.system)] if body.system else []
    messages.append(Message("user", _content(body.prompt, body.images, "images")))
    is_plain_text = not (body.system or body.images)
    return ChatPrompt(messages, template_kwargs=_thinking(body.think), or_text=is_plain_text)


def _message(given: bodies.OllamaMessage, index: int) -> Message:
    place = f"messages[{index}]"
    calls = []
    for number, call in enumerate(given.tool_calls):
        arguments = call.function.arguments
        if not isinstance(arguments, str):
            arguments = as_json(f"{place}.tool_calls", arguments)
        calls.append(ToolCall(call.id or f"call_{index}_{number}", call.function.name, arguments))
    # Most clients drop the ids of calls. A result is then paired with its call by name and order.
    return Message(
        ROLES[checks.word(f"{place}.role", given.role, ROLES)],
        _content(given.content, given.images, f"{place}.images"),
        given.tool_name or given.name,
        given.thinking or None,
        calls,
        given.tool_call_id or None,
    )


def _content(text: str, images: list[str], place: str) -> str | list[str | ImageInput]:
    """As in Ollama, a message's images come before its text."""
    if not images:
        return text
    parts: list[str | ImageInput] = []
    for index, image in enumerate(images):
        name = f"{place}[{index}]"
        parts.append(ImageInput(read_base64(name, image), None, "auto", name))
    return [*parts, text] if text else parts


def _thinking(think: bool | str | None) -> Json:
    if isinstance(think, bool):
        return {"enable_thinking": think}
    return thinking_variables(think or None)


def _constraint(given: str | Json) -> Constraint | None:
    if isinstance(given, dict):
        return schema_constraint("format", given)
    return schema_constraint("format", ANY_OBJECT) if given else None


def _sampling(given: bodies.OllamaOptions) -> Sampling:
    options = msgspec.structs.replace(given)
    # In Ollama, only a positive number is a limit.
    if options.num_predict is not None and options.num_predict <= 0:
        options.num_predict = NO_LIMIT
    if options.repeat_last_n == -1:
        options.repeat_last_n = checks.LARGEST_INT32
    if options.repeat_last_n is None and options.repeat_penalty is not None:
        options.repeat_last_n = OLLAMA_REPEAT_LAST_N
    return read_sampling(options, OLLAMA_NAMES, "options.")
