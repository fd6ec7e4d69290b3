"""Tools, past calls and their results as plain text, for a template that would drop them."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from inferry.chat.messages import Json, append_parts, append_text, text_part
from inferry.chat.template import ChatTemplate

TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, give its name and its arguments in exactly this form:\n{example}"
)
RESULT_TAGS = ("<tool_response>\n", "\n</tool_response>")


class PastCall(NamedTuple):
    """A tool call from earlier in the conversation."""

    name: str
    arguments: Any  # Parsed JSON, usually a dict; or the text itself, where that is not valid JSON.


SpellCalls = Callable[[list[PastCall]], str]


def spell_history(
    messages: list[Json],
    spell_calls: SpellCalls,
    template: ChatTemplate,
    result_tags: tuple[str, str] = RESULT_TAGS,
) -> list[Json]:
    """Writes calls into their message's text, and each run of results into one user message."""
    spelled: list[Json] = []
    after_result = False
    for message in messages:
        role = message["role"]
        if role == "tool":
            if not after_result:
                spelled.append({"role": "user", "content": []})
            append_text(spelled[-1], result_tags[0], separator="\n")
            append_parts(spelled[-1], message["content"])
            append_text(spelled[-1], result_tags[1])
        elif role == "user" and after_result and not template.accepts_roles("user", "user"):
            append_parts(spelled[-1], message["content"], separator="\n\n")
        else:
            functions = [call["function"] for call in message.pop("tool_calls", [])]
            if functions:
                calls = [
                    PastCall(function["name"], function["arguments"]) for function in functions
                ]
                append_text(message, spell_calls(calls), separator="\n")
            spelled.append(message)
        after_result = role == "tool"
    return spelled


def spell_tools(
    messages: list[Json], tools: list[Json], spell_calls: SpellCalls, template: ChatTemplate
) -> list[Json]:
    """Lists the tools in the system message, and shows how to call one.

    Where the template refuses a system message, they go before the first user message's text.
    """
    instructions = TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
        example=spell_calls([PastCall("function_name", {"argument_name": "value"})]),
    )
    first = messages[0]
    if first["role"] in ("system", "developer"):
        append_text(first, instructions, separator="\n\n")
        return messages
    instructed = {"role": "system", "content": [text_part(instructions)]}
    if first["role"] == "user" and not template.accepts_roles("system", "user"):
        append_parts(instructed, first["content"], separator="\n\n")
        first["content"] = instructed["content"]
        return messages
    return [instructed, *messages]
