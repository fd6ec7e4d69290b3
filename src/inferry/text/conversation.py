"""From messages and tools to the text of a prompt."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.chat import Message, Tool, ToolCall
from inferry.core.errors import InvalidRequestError
from inferry.core.requests import ChatPrompt
from inferry.text import tool_formats
from inferry.text.parser import END_THINK, THINK, Thinking
from inferry.text.template import ChatTemplate, Json, read_templates

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
# For a template that knows no tools.
TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, give its name and its arguments in exactly this form:\n{example}"
)
_CONTINUE_HERE = "\ufdd1\ufdee"


class Conversation:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, tool_format: str) -> None:
        self._source, self._tokenizer = checkpoint.source, tokenizer
        self.templates = read_templates(checkpoint, tokenizer.config, tokenizer.roles)
        sources = "".join(template.source for template in self.templates.values())
        self.tool_format = tool_formats.choose(tool_format, sources)
        self._thinks = THINK in sources or tokenizer.token_id(THINK) is not None

    def render(self, prompt: ChatPrompt) -> str:
        template = self.templates.get("tool_use") if prompt.tools else None
        template = template or self.templates.get("default")
        if template is None:
            raise InvalidRequestError(
                f"{self._source} has no chat template; give it plain text to complete",
                param="messages",
            )
        if reserved := [name for name in RESERVED_VARIABLES if name in prompt.template_kwargs]:
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {reserved[0]}", param="chat_template_kwargs"
            )
        messages = [self._plain(message, template) for message in prompt.messages]
        tools = [_describe(tool) for tool in prompt.tools]
        if not template.mentions("tool_calls"):
            messages = list(self._spell_calls(messages))
        elif self.tool_format.one_call_a_message:
            messages = list(_split_calls(messages))
        if tools and not template.takes_tools:
            messages = self._instruct(messages, tools)

        continued = prompt.continue_final_message
        if continued:
            messages[-1]["content"] += _CONTINUE_HERE
        opens_turn = prompt.add_generation_prompt and not continued
        variables = {"tools": tools or None, "add_generation_prompt": opens_turn}
        text = template.render(messages, prompt.template_kwargs | variables)
        if continued and _CONTINUE_HERE not in text:
            raise InvalidRequestError(
                "the model's chat template drops the final message's text",
                param="continue_final_message",
            )
        return text.rpartition(_CONTINUE_HERE)[0] if continued else text

    def thinking(self, text: str) -> Thinking:
        """What the end of a rendered prompt leaves to the reply."""
        end = text.rstrip()
        if not self._thinks or end.endswith(END_THINK):
            return "never"
        return "open" if end.endswith(THINK) else "optional"

    def _plain(self, message: Message, template: ChatTemplate) -> Json:
        role, content = message.role, message.content
        if role == "developer" and not template.mentions("developer"):
            role = "system"
        if role in ("user", "tool"):
            content = self._tokenizer.quote(content)
        answered = message.tool_call_id
        optional = {
            "name": message.name and self._tokenizer.quote(message.name),
            "reasoning_content": message.reasoning,
            "tool_calls": [self._plain_call(call) for call in message.tool_calls],
            "tool_call_id": answered and self.tool_format.call_id(answered),
        }
        return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}

    def _plain_call(self, call: ToolCall) -> Json:
        arguments: Any = call.arguments
        try:
            arguments = json.loads(call.arguments or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            arguments = call.arguments  # A model wrote it, and it may have been cut short.
        function = {"name": call.name, "arguments": arguments}
        return {"id": self.tool_format.call_id(call.id), "type": "function", "function": function}

    def _spell_calls(self, messages: list[Json]) -> Iterator[Json]:
        """Writes calls and their results into the text, where the template would drop them."""
        for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                results = (
                    f"<tool_response>\n{each['content']}\n</tool_response>" for each in group
                )
                yield {"role": "user", "content": "\n".join(results)}
                continue
            for message in group:
                if calls := [call["function"] for call in message.pop("tool_calls", [])]:
                    text = self.tool_format.spell([(c["name"], c["arguments"]) for c in calls])
                    message["content"] = "\n".join(filter(None, [message["content"], text]))
                yield message

    def _instruct(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        instructions = TOOL_INSTRUCTIONS.format(
            tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
            example=self.tool_format.spell([("function_name", {"argument_name": "value"})]),
        )
        first, *rest = messages
        if first["role"] in ("system", "developer"):
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
        return [{"role": "system", "content": instructions}, *messages]


def _describe(tool: Tool) -> Json:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    function = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def _split_calls(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        calls = message.get("tool_calls")
        yield from (message | {"tool_calls": [call]} for call in calls) if calls else [message]
