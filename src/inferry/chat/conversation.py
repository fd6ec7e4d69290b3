"""From messages and tools to the text of a prompt."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from inferry.chat import tool_formats
from inferry.chat.parser import END_THINK, THINK, Thinking
from inferry.chat.template import ChatTemplate, Json, read_templates
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import Quoter, Tokenizer
from inferry.core.chat import Message, Tool, ToolCall
from inferry.core.errors import InvalidRequestError, UnsupportedModelError
from inferry.core.requests import ChatPrompt

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
# For a template that knows no tools.
TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, give its name and its arguments in exactly this form:\n{example}"
)
# Special tokens that shape turns and images, by their spelling.
STRUCTURAL = re.compile(r"<[|｜]|\[|</?s>|<(start|end)_of_|<fake_token|<global-img|<row_|<image")
_CONTINUE_HERE = "\ufdd1\ufdee"


class Conversation:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        tool_format: str,
        placeholder: str | None,
        variables: Json | None = None,
    ) -> None:
        """`placeholder` is the token that stands for an image, if the model sees.

        `variables` are for the template, where a request does not set them.
        """
        self._variables = variables or {}
        self._source, self._placeholder = checkpoint.source, placeholder
        self.templates = read_templates(checkpoint, tokenizer.config, tokenizer.roles)
        sources = "".join(template.source for template in self.templates.values())
        self.tool_format = tool_formats.choose(tool_format, sources)
        self._thinks = THINK in sources or tokenizer.token_id(THINK) is not None
        # Others, such as the tags of a markup that the model knows, are for users to write.
        named = sources + "".join(tokenizer.roles.values())
        structural = [
            each for each in tokenizer.special.values() if each in named or STRUCTURAL.match(each)
        ]
        self._quote_user = Quoter(structural)
        self._quote_others = Quoter([placeholder] if placeholder else [])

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
        if prompt.images and not self._placeholder:
            raise UnsupportedModelError(f"{self._source} cannot see images", param="messages")
        messages = [self._plain(message, template) for message in prompt.messages]
        tools = [self._quote_values(_describe(tool)) for tool in prompt.tools]
        if not template.mentions("tool_calls"):
            messages = list(self._spell_calls(messages))
        elif self.tool_format.one_call_a_message:
            messages = list(_split_calls(messages))
        if tools and not template.takes_tools:
            messages = self._instruct(messages, tools)

        continued = prompt.continue_final_message
        if continued:
            _extend(messages[-1], _CONTINUE_HERE + " ")  # The space shows if the template trims.
        opens_turn = prompt.add_generation_prompt and not continued
        variables = {"tools": tools or None, "add_generation_prompt": opens_turn}
        text = template.render(messages, self._variables | prompt.template_kwargs | variables)
        if continued and _CONTINUE_HERE not in text:
            raise InvalidRequestError(
                "the model's chat template drops the final message's text",
                param="continue_final_message",
            )
        if not continued:
            return text
        before, _, after = text.rpartition(_CONTINUE_HERE)
        return before if after.startswith(" ") else before.rstrip()

    def thinking(self, text: str) -> Thinking:
        """What the end of a rendered prompt leaves to the reply."""
        end = text.rstrip()
        if not self._thinks or end.endswith(END_THINK):
            return "never"
        return "open" if end.endswith(THINK) else "optional"

    def _plain(self, message: Message, template: ChatTemplate) -> Json:
        role = message.role
        if role == "developer" and not template.mentions("developer"):
            role = "system"
        quote = self._quote_user if role in ("user", "tool") else self._quote_others
        content = [
            _text(quote(part)) if isinstance(part, str) else {"type": "image"}
            for part in message.parts or [""]
        ]
        answered = message.tool_call_id
        optional = {
            "name": message.name and self._quote_user(message.name),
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
        function = self._quote_values({"name": call.name, "arguments": arguments})
        return {"id": self.tool_format.call_id(call.id), "type": "function", "function": function}

    def _quote_values(self, value: Any) -> Any:
        """A model copies its user's words into a call, and they must stay text there too."""
        if isinstance(value, dict):
            return {
                self._quote_values(key): self._quote_values(each) for key, each in value.items()
            }
        if isinstance(value, list):
            return list(map(self._quote_values, value))
        return self._quote_user(value) if isinstance(value, str) else value

    def _spell_calls(self, messages: list[Json]) -> Iterator[Json]:
        """Writes calls and their results into the text, where the template would drop them."""
        for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                answer: Json = {"role": "user", "content": []}
                for result in group:
                    _extend(answer, "<tool_response>\n", "\n")
                    for part in result["content"]:
                        if "text" in part:
                            _extend(answer, part["text"])
                        else:
                            answer["content"].append(part)
                    _extend(answer, "\n</tool_response>")
                yield answer
                continue
            for message in group:
                if calls := [call["function"] for call in message.pop("tool_calls", [])]:
                    _extend(
                        message,
                        self.tool_format.spell([(c["name"], c["arguments"]) for c in calls]),
                        "\n",
                    )
                yield message

    def _instruct(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        instructions = TOOL_INSTRUCTIONS.format(
            tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
            example=self.tool_format.spell([("function_name", {"argument_name": "value"})]),
        )
        if messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": []}, *messages]
        _extend(messages[0], instructions, "\n\n")
        return messages


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _extend(message: Json, text: str, separator: str = "") -> None:
    """Adds to the text that ends a message."""
    parts = message["content"]
    before = parts.pop()["text"] if parts and "text" in parts[-1] else ""
    parts.append(_text(before + separator * bool(before) + text))


def _describe(tool: Tool) -> Json:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    function = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def _split_calls(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        calls = message.get("tool_calls")
        yield from (message | {"tool_calls": [call]} for call in calls) if calls else [message]
