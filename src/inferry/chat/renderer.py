"""From messages and tools to the text of a prompt."""

import json
import logging
from itertools import takewhile
from typing import Any

import msgspec

from inferry.chat import conversation, probe, quoting
from inferry.chat.messages import Json, text_part
from inferry.chat.quoting import TextQuoter
from inferry.chat.reply_formats import FORMATS, GENERIC
from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions, Thinking
from inferry.chat.reply_formats.syntax import markup
from inferry.chat.template import TemplateRefusalError, read_templates
from inferry.chat.traits import TemplateTraits
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.chat import Message, Tool, ToolCall
from inferry.core.errors import CheckpointError, InvalidRequestError
from inferry.core.requests import ChatPrompt

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_CONTINUE_HERE = "\ufdd1\ufdee"  # Two noncharacters, which mark the end of a begun message.
_EVERYTHING = ReplyOptions("optional", [Tool("any")])

log = logging.getLogger("inferry")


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
        self._prefix = checkpoint.chat_prefix
        self._system_message = checkpoint.system_message
        self._examples = checkpoint.example_messages
        self._placeholder = placeholder
        self._variables = variables or {}
        self.templates = read_templates(checkpoint, tokenizer.config, tokenizer.roles)
        self._traits = {name: TemplateTraits(each) for name, each in self.templates.items()}
        self.reply_format = self._choose_format(format_name, tokenizer)
        self._is_generic = self.reply_format.name == GENERIC.name
        self._has_told_of_generic = False

        markers = self.reply_format.markers(_EVERYTHING)
        written = "".join([*(each.source for each in self.templates.values()), *markers])
        control = quoting.control_tokens(tokenizer, written) | set(filter(None, [placeholder]))
        self._quote = TextQuoter(control | quoting.markup_tokens(tokenizer, written))
        # System prompts and past replies may speak in the model's own tags, as templates expect.
        # A begun reply may also begin a call.
        tags = [tag for tag in self.reply_format.thinking or () if len(markup.tokens(tag)) == 1]
        self._quote_author = TextQuoter(control, allowed=tags)
        self._quote_begun = TextQuoter(control, allowed=markers)

    def _choose_format(self, name: str, tokenizer: Tokenizer) -> ReplyFormat:
        def is_token(spelling: str) -> bool:
            return tokenizer.token_id(spelling) is not None

        traits = self._traits.get("tool_use") or self._traits.get("default")
        try:
            if traits:
                return probe.format_for(name, traits, is_token)
        except CheckpointError as error:  # Only chats fail: plain text can still be completed.
            log.warning("%s", error)
        return FORMATS.get(name, GENERIC).with_thinking(None, is_token)

    def render(self, prompt: ChatPrompt) -> str:
        traits = self._traits_for(prompt)
        self._check(prompt)
        try:
            text = self._render(self._with_own_messages(prompt), traits)
        except TemplateRefusalError as error:
            raise InvalidRequestError(
                f"the model's chat template refuses these messages: {error}", param="messages"
            ) from None
        except RecursionError:
            raise InvalidRequestError(
                "a tool, a call or a template variable is nested too deeply", param="messages"
            ) from None
        return text if text.lstrip().startswith(self._prefix) else self._prefix + text

    def _with_own_messages(self, prompt: ChatPrompt) -> ChatPrompt:
        """Adds the checkpoint's system message, unless the prompt has one, and its examples."""
        system = list(takewhile(lambda each: each.role in ("system", "developer"), prompt.messages))
        turns = prompt.messages[len(system) :]
        if self._system_message and not system:
            system = [Message("system", self._system_message)]
        return msgspec.structs.replace(prompt, messages=[*system, *self._examples, *turns])

    def thinking_after(self, text: str) -> Thinking:
        """What the end of a rendered prompt leaves to the reply."""
        return self.reply_format.thinking_after(text)

    def _render(self, prompt: ChatPrompt, traits: TemplateTraits) -> str:
        tools = [self._tool(tool) for tool in prompt.tools]
        variables = self._variables | self._quote.json(prompt.template_kwargs)
        effort = variables.pop("reasoning_effort", None)
        enabled = variables.pop("enable_thinking", None)
        if effort == "none":
            enabled, effort = False, None
        variables = self.reply_format.thinking_variables(enabled, effort) | variables
        opens_turn = prompt.add_generation_prompt and not prompt.continue_final_message
        variables["add_generation_prompt"] = opens_turn

        listed = tools if tools and traits.tool_prompt and not self._is_generic else None
        try:
            text = self._render_with(prompt, traits, tools, listed, variables)
        except TemplateRefusalError:
            # An effort is only a hint, and many templates stumble over valid schemas.
            variables.pop("reasoning_effort", None)
            candidates = [listed, [_with_every_field(tool) for tool in listed or []], None]
            listed = next(filter(traits.accepts_tools, candidates), None)
            text = self._render_with(prompt, traits, tools, listed, variables)

        tags = self.reply_format.thinking
        if tags and opens_turn and enabled is False and self.thinking_after(text) == "open":
            return text + tags.closing  # The template has no switch.
        return text

    def _render_with(
        self,
        prompt: ChatPrompt,
        traits: TemplateTraits,
        tools: list[Json],
        listed: list[Json] | None,
        variables: Json,
    ) -> str:
        """The template lists `listed`. If those are none, the system message lists `tools`."""
        begun = len(prompt.messages) - 1 if prompt.continue_final_message else None
        messages = [
            self._message(message, is_begun=index == begun)
            for index, message in enumerate(prompt.messages)
        ]
        unlisted = [] if listed else tools
        messages = conversation.arrange(messages, unlisted, self.reply_format, traits)
        text = traits.render(messages, listed, variables)
        return _up_to_the_mark(text) if prompt.continue_final_message else text

    def _traits_for(self, prompt: ChatPrompt) -> TemplateTraits:
        if prompt.tools and self._is_generic and not self._has_told_of_generic:
            self._has_told_of_generic = True
            log.warning(
                "the chat template of %s has no call syntax that Inferry knows, so it is asked "
                "for calls in the generic format, which a grammar enforces",
                self._model_name,
            )
        wants_tool_use = prompt.tools and not (self._is_generic and "default" in self._traits)
        if wants_tool_use and "tool_use" in self._traits:
            return self._traits["tool_use"]
        if "default" not in self._traits:
            raise InvalidRequestError(
                f"{self._model_name} has no chat template; give it plain text to complete",
                param="messages",
            )
        return self._traits["default"]

    def _check(self, prompt: ChatPrompt) -> None:
        for name in RESERVED_VARIABLES:
            if name in prompt.template_kwargs:
                raise InvalidRequestError(
                    f"chat_template_kwargs cannot set {name}", param="chat_template_kwargs"
                )

    def _message(self, message: Message, *, is_begun: bool) -> Json:
        quote = self._quote if message.role in ("user", "tool") else self._quote_author
        if is_begun and message.role == "assistant":
            quote = self._quote_begun
        content = [
            text_part(quote.text(part)) if isinstance(part, str) else {"type": "image"}
            for part in message.parts or [""]
        ]
        if is_begun:
            before = content.pop()["text"] if "text" in content[-1] else ""
            # The space shows whether the template trims.
            content.append(text_part(before + _CONTINUE_HERE + " "))
        fields: Json = {"role": message.role, "content": content}
        for key in ("name", "reasoning", "tool_call_id"):
            if text := getattr(message, key):
                fields[key] = self._quote.text(text)
        if message.tool_calls:
            fields["tool_calls"] = [self._call(call) for call in message.tool_calls]
        return fields

    def _call(self, call: ToolCall) -> Json:
        arguments: Any
        try:
            arguments = json.loads(call.arguments or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()  # It fails on half a surrogate pair.
        except (ValueError, RecursionError):
            arguments = call.arguments  # A model wrote it, and it may have been cut short.
        # A model copies its user's words into a call, and they must stay text there too.
        function = {"name": self._quote.text(call.name), "arguments": self._quote.json(arguments)}
        return {"id": self._quote.text(call.id), "type": "function", "function": function}

    def _tool(self, tool: Tool) -> Json:
        fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        function = {
            key: self._quote.json(value) for key, value in fields.items() if value is not None
        }
        return {"type": "function", "function": function}


def _with_every_field(tool: Json) -> Json:
    """The tool with the optional fields that some templates take for granted."""
    function = {"description": "", "parameters": {}} | tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | function["parameters"]
    if isinstance(parameters["properties"], dict):
        parameters["properties"] = {
            key: schema | {"description": schema.get("description", "")}
            for key, schema in parameters["properties"].items()
            if isinstance(schema, dict)
        }
    return tool | {"function": function | {"parameters": parameters}}


def _up_to_the_mark(text: str) -> str:
    """The prompt up to the end of the last message's text, which the reply will continue."""
    if _CONTINUE_HERE not in text:
        raise InvalidRequestError(
            "the model's chat template drops the final message's text",
            param="continue_final_message",
        )
    before, _, after = text.rpartition(_CONTINUE_HERE)
    return before if after.startswith(" ") else before.rstrip()
