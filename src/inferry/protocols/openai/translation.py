"""From bodies to requests."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.core.requests import (
    ChatPrompt,
    GenerateRequest,
    InfillPrompt,
    Prompt,
    TextPrompt,
    TokenPrompt,
)
from inferry.core.sampling import Sampling
from inferry.protocols.errors import unsupported
from inferry.protocols.fields import Json
from inferry.protocols.openai import bodies
from inferry.protocols.openai.messages import (
    ConstraintFields,
    read_constraint,
    read_messages,
    read_tool_choice,
)
from inferry.protocols.translation import ANY_OBJECT, read_tools, thinking_variables

OPENAI_TEMPERATURE = 1.0
# For how long each `prompt_cache_retention` lets a prompt's cache stay on disk.
RETENTION_SECONDS = {"in_memory": 0, "in-memory": 0, "24h": 24 * 3600}
# Other names for sampling options.
SYNONYMS = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_context_size",
}


def chat_request(body: bodies.ChatBody) -> GenerateRequest:
    alternatives = checks.integer("top_logprobs", body.top_logprobs or 0, 0)
    if alternatives and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs: true", param="top_logprobs")
    return generate_request(
        body,
        prompts=[_chat_prompt(body, thinking_variables(body.reasoning_effort))],
        logprobs=alternatives if body.logprobs else None,
        tool_choice=read_tool_choice(body.tool_choice, body.parallel_tool_calls),
    )


def completion_request(body: bodies.CompletionBody) -> GenerateRequest:
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of", "a best_of other than n")
    logprobs = None if body.logprobs is None else checks.integer("logprobs", body.logprobs, 0)
    return generate_request(
        body,
        prompts=_completion_prompts(body),
        logprobs=logprobs,
        echo=body.echo,
        prompt_logprobs=body.echo and logprobs is not None,
    )


def _completion_prompts(body: bodies.CompletionBody) -> list[Prompt]:
    given = body.prompt
    is_one_prompt = isinstance(given, str) or (given and isinstance(given[0], int))
    prompts: Sequence[object] = [given] if is_one_prompt else given
    if not body.suffix:
        return [_plain_prompt(each, body.add_special_tokens) for each in prompts]
    if body.echo:
        raise unsupported("echo", "echo with a suffix")
    if not body.add_special_tokens:
        raise unsupported("add_special_tokens", "add_special_tokens: false with a suffix")
    filled: list[Prompt] = []
    for prefix in prompts:
        if not isinstance(prefix, str):
            checks.refuse("prompt", "text, since there is a suffix", prefix)
        filled.append(InfillPrompt(prefix, body.suffix))
    return filled


def read_prompt(body: bodies.PromptBody) -> Prompt:
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("give either prompt or messages", param="prompt")
    if body.prompt is not None:
        if body.tools or body.chat_template_kwargs or body.continue_final_message:
            raise InvalidRequestError("tools and chat options need messages", param="messages")
        return _plain_prompt(body.prompt, body.add_special_tokens is not False)
    if body.add_special_tokens:
        raise unsupported("add_special_tokens", "add_special_tokens with messages")
    return _chat_prompt(body, {})


def _plain_prompt(given: object, add_special_tokens: bool) -> Prompt:
    if isinstance(given, str):
        return TextPrompt(given, add_special_tokens)
    return TokenPrompt(checks.token_ids("prompt", given))


def _chat_prompt(
    body: bodies.ChatBody | bodies.PromptBody, variables: Mapping[str, Any]
) -> ChatPrompt:
    return ChatPrompt(
        read_messages(body.messages or []),
        read_tools(body.tools),
        {**variables, **body.chat_template_kwargs},
        body.add_generation_prompt,
        body.continue_final_message,
    )


def generate_request(
    body: bodies.GenerationBody, constraints: ConstraintFields | None = None, **fields: Any
) -> GenerateRequest:
    """The request that any kind of generation body makes, with `fields` added to it.

    `constraints` are the fields that can give a constraint in this kind of body alone.
    """
    return GenerateRequest(
        sampling=_sampling(body),
        fallback_temperature=OPENAI_TEMPERATURE,
        n=checks.integer("n", body.n, 1),
        constraint=read_constraint((constraints or {}) | _constraints(body)),
        loop_guard=body.loop_guard,
        include_stop=body.include_stop_str_in_output,
        skip_special_tokens=body.skip_special_tokens,
        cache_prompt=body.cache_prompt,
        disk_cache_seconds=RETENTION_SECONDS.get(body.prompt_cache_retention or ""),
        **fields,
    )


def _sampling(body: bodies.GenerationBody) -> Sampling:
    sampling = Sampling.of({name: getattr(body, name) for name in Sampling.__struct_fields__})
    for synonym, name in SYNONYMS.items():
        value = getattr(body, synonym, None)
        if synonym == "repeat_last_n" and value == -1:  # The whole context.
            value = checks.LARGEST_INT32
        if value is not None:
            sampling = msgspec.structs.replace(
                sampling, **{name: Sampling.check(name, value, synonym)}
            )
    return sampling


def format_schema(kind: str, schema: Json | None, param: str) -> Json | None:
    """The schema that a format of this type enforces."""
    if schema is None and kind == "json_schema":
        checks.refuse(param, "a JSON schema", None)
    if kind == "text":
        return None
    return ANY_OBJECT if schema is None else schema


def _constraints(body: bodies.GenerationBody) -> ConstraintFields:
    form = body.response_format or bodies.ResponseFormat("text")
    schema = form.json_schema.schema if form.json_schema else form.schema
    schema = format_schema(form.type, schema, "response_format.json_schema.schema")
    outputs = body.structured_outputs or bodies.StructuredOutputs()
    return {
        "response_format": ("json_schema", schema),
        "structured_outputs.json": ("json_schema", outputs.json),
        "structured_outputs.json_object": (
            "json_schema",
            ANY_OBJECT if outputs.json_object else None,
        ),
        "structured_outputs.regex": ("regex", outputs.regex),
        "structured_outputs.choice": ("choice", outputs.choice),
        "structured_outputs.grammar": ("grammar", outputs.grammar),
        "guided_json": ("json_schema", body.guided_json),
        "guided_regex": ("regex", body.guided_regex),
        "guided_choice": ("choice", body.guided_choice),
        "guided_grammar": ("grammar", body.guided_grammar),
        "json_schema": ("json_schema", body.json_schema),
        "grammar": ("grammar", body.grammar or None),
    }
