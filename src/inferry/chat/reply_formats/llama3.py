"""The format of Llama 3.1 to 3.3. The calls are the whole reply, and need no marker:

{"name": "f", "parameters": {"a": "x"}}; {"name": "g", "parameters": {}}
"""

from inferry.chat import lark
from inferry.chat.messages import Json
from inferry.chat.reply_formats import json_calls
from inferry.chat.reply_formats.base import ReplyOptions
from inferry.chat.reply_formats.spelling import PastCall
from inferry.chat.reply_formats.tagged import TaggedFormat
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading
from inferry.chat.template import ChatTemplate

ARGUMENTS_KEY = "parameters"
TEXT_THAT_IS_NO_OBJECT = r"/\s*[^{\s](?s:.*)/"


class Llama3(TaggedFormat):
    call_opening = "<|python_tag|>"  # The model may leave it out.

    def recognizes(self, template_source: str) -> bool:
        return "<|start_header_id|>" in template_source and "ipython" in template_source

    def template_inputs(
        self, messages: list[Json], tools: list[Json], template: ChatTemplate
    ) -> tuple[list[Json], list[Json]]:
        if template.mentions("tool_calls"):
            messages = _one_call_a_message(messages)
        return super().template_inputs(messages, tools, template)

    def read_leading_calls(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        yield from stream.accept(self.call_opening)
        yield from self.read_calls(stream, options)

    def read_calls(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        yield from json_calls.read(stream, only_names={tool.name for tool in options.tools})

    def start_rules(
        self, options: ReplyOptions, has_answer: bool, special: lark.SpecialTokens
    ) -> list[str]:
        if options.tool_choice.mode == "required":
            return ["start: calls"]
        if has_answer:
            return [f"start: calls | {lark.ANSWER}"]
        opening = lark.marker(self.call_opening, special)
        return [f"start: calls | {TEXT_THAT_IS_NO_OBJECT} | {opening} calls"]

    def call_rules(self, options: ReplyOptions, special: lark.SpecialTokens) -> list[str]:
        more = '("; " call)*' if options.several_calls else ""
        return [f"calls: call {more}", *json_calls.rules(options.callable_tools, ARGUMENTS_KEY)]

    def spell_calls(self, calls: list[PastCall]) -> str:
        return "; ".join(json_calls.spell(call, ARGUMENTS_KEY) for call in calls)


def _one_call_a_message(messages: list[Json]) -> list[Json]:
    """Repeats a message for each of its calls, since the templates refuse two calls in one."""
    split = []
    for message in messages:
        if "tool_calls" in message:
            split += [message | {"tool_calls": [call]} for call in message["tool_calls"]]
        else:
            split.append(message)
    return split
