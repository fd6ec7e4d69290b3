"""From messages and tools to the text of a prompt."""

import json
from typing import Any

from inferry.chat.messages import Json, append_text, text_part
from inferry.chat.quoting import UserQuoter, keep_apart
from inferry.chat.reply_formats import choose_format
from inferry.chat.reply_formats.base import Thinking
from inferry.chat.template import ChatTemplate, read_templates
from inferry.checkpoints import multimodal
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import Quoter, Tokenizer
from inferry.core.chat import Message, Tool, ToolCall
from inferry.core.errors import InvalidRequestError, UnsupportedModelError
from inferry.core.requests import ChatPrompt

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_CONTINUE_HERE = "\ufdd1\ufdee"  # Two noncharacters, which mark the end of a begun message.


class ChatRenderer:
    """Renders one model's chat prompts, with its chat templates and its reply format."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        format_name: str,
        placeholder: str | None,
        variables: Json | None = None,
    ) -> None:
        """`placeholder` is the token that stands for an image, if the model sees.

        `variables` are for the template, where a request does not set them.
        """
        self._model_name = checkpoint.source
        self._why_it_cannot_see = multimodal.why_it_cannot_see(checkpoint)
        self._tokenizer = tokenizer
        self._prefix = checkpoint.chat_prefix
        self._placeholder = placeholder
        self._variables = variables or {}
        self.templates = read_templates(checkpoint, tokenizer.config, tokenizer.roles)
        self.reply_format = choose_format(format_name, self.templates.values())
        self._template_source = "".join(template.source for template in self.templates.values())
        self._quote_user = UserQuoter(tokenizer, self._template_source)
        self._quote_placeholder = Quoter([placeholder] if placeholder else [])

    def render(self, prompt: ChatPrompt) -> str:
        template = self._template_for(prompt)
        self._check(prompt)
        messages = [self._message(message, template) for message in prompt.messages]
        tools = [self._tool(tool) for tool in prompt.tools]
        messages, tools = self.reply_format.template_inputs(messages, tools, template)

        opens_turn = prompt.add_generation_prompt and not prompt.continue_final_message
        variables = self._variables | prompt.template_kwargs
        variables |= {"tools": tools or None, "add_generation_prompt": opens_turn}
        if prompt.continue_final_message:
            text = _render_unfinished(template, messages, variables)
        else:
            text = template.render(messages, variables)
        return text if text.lstrip().startswith(self._prefix) else self._prefix + text

    def thinking_after(self, text: str) -> Thinking:
        """What the end of a rendered prompt leaves to the reply."""
        return self.reply_format.thinking_after(text, self._knows)

    def _knows(self, marker: str) -> bool:
        return marker in self._template_source or self._tokenizer.token_id(marker) is not None

    def _template_for(self, prompt: ChatPrompt) -> ChatTemplate:
        if prompt.tools and "tool_use" in self.templates:
            return self.templates["tool_use"]
        if "default" not in self.templates:
            raise InvalidRequestError(
                f"{self._model_name} has no chat template; give it plain text to complete",
                param="messages",
            )
        return self.templates["default"]

    def _check(self, prompt: ChatPrompt) -> None:
        for name in RESERVED_VARIABLES:
            if name in prompt.template_kwargs:
                raise InvalidRequestError(
                    f"chat_template_kwargs cannot set {name}", param="chat_template_kwargs"
                )
        if prompt.images and not self._placeholder:
            raise UnsupportedModelError(self._why_it_cannot_see, param="messages")

    def _message(self, message: Message, template: ChatTemplate) -> Json:
        role = message.role
        if role == "developer" and not template.mentions("developer"):
            role = "system"
        is_outside_text = role in ("user", "tool")
        quote = self._quote_user.text if is_outside_text else self._quote_placeholder
        content = [
            text_part(quote(part)) if isinstance(part, str) else {"type": "image"}
            for part in message.parts or [""]
        ]
        if is_outside_text:
            keep_apart(content)
        fields: Json = {"role": role, "content": content}
        if message.name:
            fields["name"] = self._quote_user.text(message.name)
        if message.reasoning:
            fields["reasoning_content"] = message.reasoning
        if message.tool_calls:
            fields["tool_calls"] = [self._call(call) for call in message.tool_calls]
        if message.tool_call_id:
            fields["tool_call_id"] = self.reply_format.call_id(message.tool_call_id)
        return fields

    def _call(self, call: ToolCall) -> Json:
        arguments: Any
        try:
            arguments = json.loads(call.arguments or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()  # It fails on half a surrogate pair.
        except (ValueError, RecursionError):
            arguments = call.arguments  # A model wrote it, and it may have been cut short.
        # A model copies its user's words into a call, and they must stay text there too.
        function = self._quote_user.json({"name": call.name, "arguments": arguments})
        return {"id": self.reply_format.call_id(call.id), "type": "function", "function": function}

    def _tool(self, tool: Tool) -> Json:
        fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        function = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": self._quote_user.json(function)}


def _render_unfinished(template: ChatTemplate, messages: list[Json], variables: Json) -> str:
    """The prompt up to the end of the last message's text, which the reply will continue."""
    append_text(messages[-1], _CONTINUE_HERE + " ")  # The space shows whether the template trims.
    text = template.render(messages, variables)
    if _CONTINUE_HERE not in text:
        raise InvalidRequestError(
            "the model's chat template drops the final message's text",
            param="continue_final_message",
        )
    before, _, after = text.rpartition(_CONTINUE_HERE)
    return before if after.startswith(" ") else before.rstrip()
