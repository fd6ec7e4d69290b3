"""Two syntaxes that no model writes, and that share nothing with the real formats."""

import json

from inferry.chat import lark
from inferry.chat.reply_formats.base import ReplyFormat
from inferry.chat.reply_formats.tagged import TaggedFormat


def _properties(tool):
    return tool.parameters["properties"]


class Pairs(TaggedFormat):
    """`<ponder>Hm.</ponder>Text<do>label:text=12;size=12;</do><wait>`

    Strings are raw, so only the tool's schema tells `"12"` from `12`.
    """

    thinking_tokens = ("<ponder>", "</ponder>")
    end_tokens = ("<wait>",)
    call_opening = "<do>"
    inner_markers = ("</do>",)

    def recognizes(self, template_source):
        return "<ponder>" in template_source

    def read_calls(self, stream, options):
        name = yield from stream.read_until(":")
        tool = next((tool for tool in options.tools if tool.name == name), None)
        if tool is None:
            return
        stream.begin_call(name)
        stream.add_arguments("{")
        separator = ""
        while not (yield from stream.accept("</do>")):
            pair = yield from stream.read_until(";")
            if pair is None:  # The call is cut short.
                yield from stream.copy_rest(lambda text: None)
                stream.commit()
                return
            key, _, value = pair.partition("=")
            if _properties(tool).get(key, {}).get("type") == "string":
                value = json.dumps(value)
            stream.add_arguments(f"{separator}{json.dumps(key)}: {value}")
            separator = ", "
        stream.add_arguments("}")
        stream.end_call()
        stream.commit()

    def call_rules(self, options, special):
        calls = []
        for tool in options.callable_tools:
            call = lark.literal(f"{tool.name}:")
            for key, schema in _properties(tool).items():
                is_string = schema.get("type") == "string"
                value = '/[a-z0-9"]{1,4}/' if is_string else lark.json_value(schema)
                call += f' {lark.literal(f"{key}=")} {value} ";"'
            calls.append(call)
        more = f"({lark.marker('<do>', special)} call)*" if options.several_calls else ""
        return [
            f"calls: call {more}",
            f"call: ({' | '.join(calls)}) {lark.marker('</do>', special)}",
        ]

    def spell_calls(self, calls):
        text = ""
        for name, arguments in calls:
            pairs = "".join(f"{key}={value};" for key, value in arguments.items())
            text += f"<do>{name}:{pairs}</do>"
        return text


class Channels(ReplyFormat):
    """`<on>notes<says>Hm.<on>final<says>Text`, or `<on>label<says>{"text": "a"}` for a call.

    Even plain text has markers around it, and no one token opens the thinking.
    """

    def recognizes(self, template_source):
        return "<says>" in template_source

    def template_inputs(self, messages, tools, template):
        return messages, tools

    def thinking_after(self, prompt, knows):
        return "optional"

    def markers(self, options):
        return ["<on>", "<says>"]

    def read(self, stream, options):
        more = yield from stream.copy_until("<on>", stream.add_text)
        while more and not stream.finished:
            channel = yield from stream.read_until("<says>")
            if channel == "notes":
                stream.begin_thinking()
                more = yield from stream.copy_until("<on>", stream.add_reasoning)
                stream.end_thinking()
            elif channel in (None, "final"):
                more = yield from stream.copy_until("<on>", stream.add_text)
            else:
                stream.begin_call(channel)
                more = yield from stream.copy_until("<on>", stream.add_arguments)
                stream.end_call()

    def grammar(self, options, answer, special):
        def channel(name, content):
            on, says = lark.marker("<on>", special), lark.marker("<says>", special)
            return f"{on} {lark.literal(name)} {says} {content}"

        endings = [channel(tool.name, lark.json_arguments(tool)) for tool in options.callable_tools]
        if options.tool_choice.mode != "required":
            endings.append(channel("final", lark.ANSWER if answer else lark.ANY_TEXT))
        notes = channel("notes", "/[a-z]{1,9}/")
        return lark.combine([f"start: ({notes})? ({' | '.join(endings)})"], answer)
