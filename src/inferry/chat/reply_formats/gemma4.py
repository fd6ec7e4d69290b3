"""The format of Gemma 4. Keys are bare, and a token stands on both sides of a raw string:

<|channel>thought
Hm.<channel|><|tool_call>call:f{a:<|"|>x<|"|>,b:[1,2]}<tool_call|>
"""

import json
from typing import Any

from inferry.chat import lark
from inferry.chat.messages import Json, move_text_to_reasoning
from inferry.chat.reply_formats.syntax import literals
from inferry.chat.reply_formats.syntax.calls import Arguments, CallList, NamedCall, PastCall
from inferry.chat.reply_formats.syntax.json_calls import escaping
from inferry.chat.reply_formats.syntax.parameters import Parameter
from inferry.chat.reply_formats.syntax.rules import Rules, either, repeated, text_without
from inferry.chat.reply_formats.syntax.tag_arguments import ANY_KEY
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading, Scanner, Sink
from inferry.core.chat import Tool

QUOTE = '<|"|>'


class GemmaArguments(Arguments):
    opening = "{"

    @property
    def tokens(self) -> list[str]:
        return [QUOTE]

    def read(self, stream: ReplyStream, tool: Tool) -> Reading[bool]:
        return (yield from literals.copy_literal(stream, stream.add_arguments, _copy_string))

    def rule(self, tool: Tool, rules: Rules) -> str:
        objects = Parameter.root(tool).branches("object")
        writer = _RuleWriter(rules)
        return either([writer.branch(each) for each in objects] or ['"{}"'])

    def spell(self, call: PastCall) -> str:
        return _spell(call.members)


def _copy_string(scanner: Scanner, sink: Sink) -> Reading[bool]:
    if not (yield from scanner.accept(QUOTE)):
        return (yield from literals.copy_python_string(scanner, sink))
    sink('"')
    if (yield from scanner.copy_until([QUOTE], escaping(sink), trim=False)):
        scanner.advance(len(QUOTE))
        sink('"')
    return True


class _RuleWriter:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._written: dict[int, str] = {}  # So that a schema may refer to itself.

    def branch(self, branch: Parameter) -> str:
        rules = self._rules
        if branch.type == "string":
            raw = branch.raw_string(text_without(QUOTE))
            return f"{rules.markup(QUOTE)} {rules.markup(QUOTE, after=raw)}"
        if branch.type == "array":
            items = repeated(self._value(branch.item()), *branch.bounds("Items"), separator='","')
            return f'"[" {items} "]"'
        if branch.type != "object":
            return either([branch.json_rule(), *literals.python_constants(branch)])
        if branch.takes_any_key:
            member = rules.rule(f'{ANY_KEY} ":" {self._value(branch.member(None))}')
            members = repeated(member, 0, None, separator='","')
        else:
            listed = [
                lark.Member(
                    f"{lark.literal(key + ':')} {self._value(branch.member(key))}", required
                )
                for key, required in sorted(branch.keys().items(), key=_as_templates_sort)
            ]
            members = rules.members(listed, '","')
        return f'"{{" {members} "}}"'

    def _value(self, parameter: Parameter) -> str:
        place = id(parameter.schema)
        if place not in self._written:
            name = self._written[place] = self._rules.new_name()
            self._rules.rule(either([self.branch(each) for each in parameter.branches()]), name)
        return self._written[place]


def _as_templates_sort(member: tuple[str, Any]) -> str:
    return member[0].lower()


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        members = sorted(value.items(), key=_as_templates_sort)
        return "{" + ",".join(f"{key}:{_spell(item)}" for key, item in members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spell, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


class Gemma4(TaggedFormat):
    name = "gemma4"
    thinking = ThinkingTags("<|channel>thought", "<channel|>", switch="<|think|>")
    calls = CallList.each_after(
        "<|tool_call>", NamedCall("call:$name", GemmaArguments(), "<tool_call|>")
    )
    end_tokens = ("<|tool_response>",)  # The results follow within the model's own turn.

    def prepare_history(self, messages: list[Json]) -> None:
        # The templates write a message's text after its results, and then close the turn in which
        # the model must go on. So in that turn, the text counts as thinking.
        for message in reversed(messages):
            if message["role"] == "user":
                return
            if "tool_calls" in message:
                move_text_to_reasoning(message)
