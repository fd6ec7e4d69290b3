"""The format of MiniMax M3. Values nest as XML, and each tag follows a token, left out here:

<tool_call>
<invoke name="f"><a>x</a><b><item>1</item><item>2</item></b></invoke>
</tool_call>
"""

import json
from typing import Any

from inferry.chat import lark
from inferry.chat.messages import Json
from inferry.chat.reply_formats.syntax import markup
from inferry.chat.reply_formats.syntax.calls import Arguments, CallList, NamedCall, PastCall
from inferry.chat.reply_formats.syntax.json_calls import escaping
from inferry.chat.reply_formats.syntax.parameters import Parameter
from inferry.chat.reply_formats.syntax.rules import Rules, either, repeated, text_without
from inferry.chat.reply_formats.syntax.tag_arguments import typed
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading
from inferry.core.chat import Tool

PREFIX = "]<]minimax[>["
OPENING = PREFIX + "<$key>"
CLOSING = PREFIX + "</$key>"
DEEPEST = 100


class NestedTags(Arguments):
    opening = OPENING
    may_be_absent = True

    @property
    def tokens(self) -> list[str]:
        return [PREFIX]

    def read(self, stream: ReplyStream, tool: Tool) -> Reading[bool]:
        return (yield from _read_children(stream, Parameter.root(tool), is_array=False, depth=0))

    def rule(self, tool: Tool, rules: Rules) -> str:
        objects = Parameter.root(tool).branches("object")
        writer = _RuleWriter(rules)
        return either([writer.children(each) for each in objects] or ['""'])

    def spell(self, call: PastCall) -> str:
        return _spell(call.members)


def _sees_child(stream: ReplyStream) -> Reading[bool]:
    has_tag = yield from stream.sees([PREFIX + "<"])
    return has_tag and not (yield from stream.sees([PREFIX + "</"])) and not stream.ran_out


def _read_children(
    stream: ReplyStream, parent: Parameter, *, is_array: bool, depth: int
) -> Reading[bool]:
    stream.add_arguments("[" if is_array else "{")
    separator = ""
    while (yield from _sees_child(stream)):
        fields = yield from markup.read(stream, OPENING)
        if fields is None or depth > DEEPEST:
            return False
        key = fields["key"]
        stream.add_arguments(separator if is_array else f"{separator}{lark.literal(key)}: ")
        separator = ", "
        listed = parent.items() if is_array else parent.members_named(key)
        child = Parameter(parent.tool, {"anyOf": [each.schema for each in listed]})
        if not (yield from _read_value(stream, child, depth)):
            return False
        if not (yield from stream.accept_words([markup.spell(CLOSING, key=key)])):
            return False
    if stream.was_cut_here:
        return False
    stream.add_arguments("]" if is_array else "}")
    return True


def _read_value(stream: ReplyStream, parameter: Parameter, depth: int) -> Reading[bool]:
    types = parameter.types()
    if (yield from _sees_child(stream)):
        is_array = "array" in types and (yield from stream.sees([PREFIX + "<item>"]))
        return (yield from _read_children(stream, parameter, is_array=is_array, depth=depth + 1))
    streams = types == {"string"}
    pieces: list[str] = []
    sink = escaping(stream.add_arguments) if streams else pieces.append
    if streams:
        stream.add_arguments('"')
    if not (yield from stream.copy_until([PREFIX], sink, trim=False)):
        stream.drop_rest()
        return False
    text = "".join(pieces)
    if not text:  # Nothing at all is written for an empty value of any type.
        empty = {"string": "", "array": "[]", "object": "{}", "null": "null"}
        text = next((empty[kind] for kind in empty if kind in types), "")
    stream.add_arguments('"' if streams else typed(text, types))
    return True


class _RuleWriter:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._written: dict[tuple[int, str], str] = {}  # So that a schema may refer to itself.

    def children(self, parent: Parameter) -> str:
        if parent.type == "array":
            least, most = parent.bounds("Items")
            return repeated(self._element(parent.item(), "item"), least, most)
        members = [
            lark.Member(self._element(parent.member(key), key), required)
            for key, required in parent.keys().items()
        ]
        if members or not parent.takes_any_key:
            return self._rules.members(members)
        # No grammar can match a closing tag to an opening one, so such values are JSON text.
        return parent.json_rule() if parent.path != "#" else '""'

    def _element(self, parameter: Parameter, key: str) -> str:
        rules = self._rules
        place = (id(parameter.schema), key)
        if place not in self._written:
            name = self._written[place] = rules.new_name()
            alternatives = []
            for branch in parameter.branches():
                if branch.type == "string":
                    raw = branch.raw_string(text_without(PREFIX))
                    alternatives.append(rules.markup(CLOSING, after=raw, key=key))
                else:
                    nests = branch.type in ("array", "object")
                    value = self.children(branch) if nests else branch.json_rule()
                    alternatives.append(f"{value} {rules.markup(CLOSING, key=key)}")
            rules.rule(f"{rules.markup(OPENING, key=key)} {either(alternatives)}", name)
        return self._written[place]


def _spell(value: Any) -> str:
    if not isinstance(value, (dict, list)):
        return value if isinstance(value, str) else json.dumps(value)
    children = value.items() if isinstance(value, dict) else [("item", item) for item in value]
    return "".join(
        markup.spell(OPENING, key=key) + _spell(child) + markup.spell(CLOSING, key=key)
        for key, child in children
    )


class MiniMaxM3(TaggedFormat):
    name = "minimax_m3"
    thinking = ThinkingTags("<mm:think>", "</mm:think>")
    calls = CallList(
        f"{PREFIX}<tool_call>\n",
        NamedCall(f'{PREFIX}<invoke name="$name">', NestedTags(), f"{PREFIX}</invoke>\n"),
        closing=f"{PREFIX}</tool_call>",
    )

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        return {} if enabled is None else {"thinking_mode": "enabled" if enabled else "disabled"}
