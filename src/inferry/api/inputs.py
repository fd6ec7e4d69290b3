"""From the arguments of Python calls to requests."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, get_origin

import msgspec

from inferry.core import checks
from inferry.core.chat import Detail, ImageInput
from inferry.core.errors import InvalidRequestError
from inferry.core.requests import GenerateRequest, InfillPrompt, Prompt
from inferry.core.sampling import Sampling
from inferry.protocols.openai.bodies import PromptBody
from inferry.protocols.openai.messages import (
    MessageBody,
    ToolChoiceBody,
    read_constraint,
    read_tool_choice,
)
from inferry.protocols.openai.translation import read_prompt

# Text, token ids, or chat messages in OpenAI's form.
PromptInput = str | Sequence[int] | Sequence[Mapping[str, Any]]


class _ChatOptions(TypedDict, total=False):
    system: str | None
    images: Sequence[Any] | None
    detail: Detail | None
    add_special_tokens: bool
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool


class PromptOptions(_ChatOptions, total=False):
    """The keywords that shape a prompt."""

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None


class ReplyOptions(_ChatOptions, total=False):
    """The keywords of `run_tools`, whose tools are an argument of their own."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    repetition_context_size: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    end_token_ids: Sequence[int] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    drafts: bool | None
    raw: bool
    suffix: str | None
    n: int
    logprobs: int | bool | None
    prompt_logprobs: bool
    loop_guard: bool
    skip_special_tokens: bool | None
    cache_prompt: bool
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


class GenerateOptions(PromptOptions, ReplyOptions, total=False):
    """The keywords of `generate` and `submit`."""


def as_batch(given: object) -> tuple[list[Any], bool]:
    """The prompts, and whether they were given as a list of prompts."""
    if isinstance(given, str):
        return [given], False
    items = checks.items("prompt", given)
    is_one = bool(items) and isinstance(items[0], Mapping | numbers.Number)
    return ([items], False) if is_one else (items, True)


def prompt_of(given: object, options: Mapping[str, Any]) -> Prompt:
    """Reads text, token ids or messages, by way of the body that an HTTP request would have."""
    for name in options:
        checks.one_of("an option", name, PromptOptions.__annotations__)
    fields = {name: value for name, value in options.items() if value is not None}
    detail: Detail = checks.record("detail", fields.pop("detail", "auto"), Detail)  # type: ignore[arg-type]
    images = checks.items("images", fields.pop("images", []))
    system = fields.pop("system", None)
    if "tools" in fields:
        fields["tools"] = [
            _tool_definition(tool) for tool in checks.items("tools", fields["tools"])
        ]
    if not isinstance(given, str):
        given = checks.items("prompt", given)
    if images or system is not None or (isinstance(given, list) and _are_messages(given)):
        fields["messages"] = conversation_of(given, images)
    else:
        fields["prompt"] = given if isinstance(given, str) else checks.token_ids("prompt", given)
    body = checks.record("", fields, PromptBody)
    if system is not None and body.messages:
        body.messages.insert(0, MessageBody("system", checks.record("system", system, str)))
    _read_images(body.messages or [], detail)
    return read_prompt(body)


def _read_images(messages: list[MessageBody], detail: Detail) -> None:
    """Replaces each path, file or PIL image in the messages with an `ImageInput`."""
    for message in messages:
        if not isinstance(message.content, list):
            continue
        for part in message.content:
            if part.type == "image" and not isinstance(part.image, ImageInput):
                from inferry.media.images import image_input  # Slow to import.

                part.image = image_input(part.image, detail)


def conversation_of(given: object, images: object) -> list[Any]:
    """Text or messages as a new list of messages, with the images before the last user's text."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    messages = checks.items("prompt", given)
    if not _are_messages(messages):
        checks.refuse("prompt", "text or messages, with images, tools or a system message", given)
    if images is None or not (pictures := checks.items("images", images)):
        return messages
    for index in reversed(range(len(messages))):
        message = messages[index]
        if isinstance(message, Mapping) and message.get("role") == "user":
            content = message.get("content") or []
            if not isinstance(content, list | tuple):
                content = [{"type": "text", "text": content}]
            parts = [{"type": "image", "image": picture} for picture in pictures]
            messages[index] = {**message, "content": [*parts, *content]}
            return messages
    raise InvalidRequestError("images need a user message to go with", param="images")


def _are_messages(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], Mapping)


def _tool_definition(tool: object) -> object:
    """A function in OpenAI's form. Anything else is taken to be in that form already."""
    if not callable(tool):
        return tool
    from inferry.api.functions import FunctionTool  # Slow to import.

    return FunctionTool(tool).definition


def _checked_schema(schema: object) -> object:
    """Refuses a type that is no pydantic class, such as a dataclass or `list[City]`."""
    is_type = isinstance(schema, type) or get_origin(schema) is not None
    if is_type and not hasattr(schema, "model_json_schema"):
        expected = "a dict, JSON text or a pydantic class (`pydantic.RootModel[…]` wraps any type)"
        checks.refuse("json_schema", expected, schema)
    return schema


def generate_request(given: object, options: Mapping[str, Any]) -> GenerateRequest:
    for name in options:
        checks.one_of("an option", name, GenerateOptions.__annotations__)

    def among(names: Iterable[str]) -> dict[str, Any]:
        """Those of the named options that are set."""
        return {name: options[name] for name in names if options.get(name) is not None}

    def typed(name: str, kind: Any) -> Any:
        return checks.record(name, options.get(name), kind | None)

    prompt_options = among(PromptOptions.__annotations__)
    if options.get("system") is not None and typed("raw", bool):
        checks.refuse("system", "left out, where the prompt is raw", options["system"])
    prompt: Prompt
    if (suffix := typed("suffix", str)) is not None:
        if not isinstance(given, str):
            checks.refuse("prompt", "text, where there is a suffix", given)
        for name in prompt_options:
            checks.refuse(name, "left out, where there is a suffix", prompt_options[name])
        prompt = InfillPrompt(given, suffix)
    elif isinstance(given, str) and not typed("raw", bool):
        prompt = prompt_of([{"role": "user", "content": given}], prompt_options)
        prompt = msgspec.structs.replace(prompt, or_text=not prompt_options)
    else:
        prompt = prompt_of(given, prompt_options)
    logprobs = options.get("logprobs")
    if isinstance(logprobs, bool):
        logprobs = 0 if logprobs else None
    n = options.get("n")
    flags = among(("prompt_logprobs", "loop_guard", "skip_special_tokens", "cache_prompt"))
    return GenerateRequest(
        prompts=[prompt],
        sampling=Sampling.of(among(Sampling.__struct_fields__)),
        n=1 if n is None else checks.integer("n", n, 1),
        logprobs=None if logprobs is None else checks.integer("logprobs", logprobs, 0),
        constraint=read_constraint(
            {
                "json_schema": ("json_schema", _checked_schema(options.get("json_schema"))),
                "regex": ("regex", options.get("regex")),
                "choices": ("choice", options.get("choices")),
                "grammar": ("grammar", options.get("grammar")),
            }
        ),
        tool_choice=read_tool_choice(
            typed("tool_choice", ToolChoiceBody), typed("parallel_tool_calls", bool)
        ),
        **{name: typed(name, bool) for name in flags},
    )
