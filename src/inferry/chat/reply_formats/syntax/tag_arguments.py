"""Arguments with a tag each: `<parameter=a>x</parameter>`.

A string is written raw, and any other value as JSON. So only the tool's schema tells `1` from
`"1"`, unless the tag names the type.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from inferry.chat import lark
from inferry.chat.reply_formats.syntax import literals, markup
from inferry.chat.reply_formats.syntax.calls import Arguments, PastCall
from inferry.chat.reply_formats.syntax.json_calls import escaping
from inferry.chat.reply_formats.syntax.parameters import TYPES, Parameter, type_of
from inferry.chat.reply_formats.syntax.rules import GAP, Rules, either, text_without
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading
from inferry.core.chat import Tool

ANY_KEY = "/[A-Za-z0-9_.-]{1,64}/"
CDATA = ("<![CDATA[", "]]>")


@dataclass(frozen=True)
class TagArguments(Arguments):
    """The markup `opening`, a value, and `closing`, for each argument."""

    opening: str
    closing: str
    gap: str = "\n"  # After each argument.
    padding: str = ""  # On both sides of a value, and no part of it.
    type_word: Callable[[str], str] = str  # What `$type` is, for a JSON type.
    cdata: bool = False  # A value may be wrapped as in XML.
    may_be_absent = True

    @property
    def tokens(self) -> list[str]:
        return markup.tokens(self.opening, self.closing)

    def read(self, stream: ReplyStream, tool: Tool) -> Reading[bool]:
        stream.add_arguments("{")
        separator = ""
        while (yield from stream.sees(markup.words(self.opening))):
            fields = yield from markup.read(stream, self.opening)
            if fields is None:
                return False
            stream.add_arguments(f"{separator}{lark.literal(fields['key'])}: ")
            separator = ", "
            if not (yield from self._read_value(stream, self._types(tool, fields))):
                return False
        if stream.was_cut_here:  # More arguments might have followed.
            return False
        stream.add_arguments("}")
        return True

    def _types(self, tool: Tool, fields: dict[str, str]) -> set[str]:
        if "type" not in fields:
            return Parameter.root(tool).types_of_member(fields["key"])
        is_string = fields["type"] == self.type_word("string")
        return {"string"} if is_string else set(TYPES) - {"string"}

    def _read_value(self, stream: ReplyStream, types: set[str]) -> Reading[bool]:
        yield from stream.accept(self.padding)
        closings = {self.padding + self.closing, self.closing}
        if self.cdata and (yield from stream.accept(CDATA[0])):
            closings = {CDATA[1] + self.closing}
        streams = types == {"string"}  # Any other value must be whole before its type is known.
        pieces: list[str] = []
        sink = escaping(stream.add_arguments) if streams else pieces.append
        if streams:
            stream.add_arguments('"')
        closing = yield from stream.copy_until(closings, sink, trim=False)
        if closing is None:
            stream.drop_rest()
            return False
        stream.advance(len(closing))
        stream.add_arguments('"' if streams else typed("".join(pieces), types))
        return True

    def rule(self, tool: Tool, rules: Rules) -> str:
        objects = Parameter.root(tool).branches("object")
        return either([self._object_rule(each, rules) for each in objects] or ['""'])

    def _object_rule(self, parent: Parameter, rules: Rules) -> str:
        if parent.takes_any_key:
            before, after = self.opening.split("$key")
            value = self._value_rule(parent.member(None), after, rules)
            return f"({rules.markup(before)} {ANY_KEY} {value})*"
        members = [
            lark.Member(self._value_rule(parent.member(key), self.opening, rules, key), required)
            for key, required in parent.keys().items()
        ]
        return rules.members(members)

    def _value_rule(self, parameter: Parameter, opening: str, rules: Rules, key: str = "") -> str:
        branches = parameter.branches()
        padding = lark.literal(self.padding) if self.padding else ""
        closing = rules.markup(self.closing)
        alternatives = []
        for branch in branches:
            head = rules.markup(opening, key=key, type=self.type_word(branch.type))
            if branch.type == "string":
                raw = f"{padding} {branch.raw_string(text_without(self.closing))} {padding}"
                alternatives.append(f"{head} {rules.markup(self.closing, after=raw)}")
                continue
            # The lexer can follow a raw string beside a word only if the word takes in its padding.
            words = literals.python_constants(branch)
            words += [f'"{literals.CONSTANTS[json.loads(word)]}"' for word in words]
            if words:
                word = f"{padding} {either(words)} {padding}"
                alternatives.append(f"{head} {rules.markup(self.closing, after=word)}")
            else:
                alternatives.append(f"{head} {padding} {branch.json_rule()} {padding} {closing}")
        return f"{either(alternatives)} {GAP}"

    def spell(self, call: PastCall) -> str:
        spelled = []
        for key, value in call.members.items():
            head = markup.spell(self.opening, key=key, type=self.type_word(type_of(value)))
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            spelled += [
                head,
                self.padding,
                text,
                self.padding,
                self.closing,
                markup.spell(self.gap),
            ]
        return "".join(spelled)


def typed(text: str, types: set[str]) -> str:
    """A raw value as JSON: of one of these types if it can be, and otherwise a string."""
    trimmed = text.strip()
    source = trimmed if _json_type(trimmed) else literals.python_as_json(trimmed)
    kind = _json_type(source)
    if kind and ("string" not in types or kind in types - {"string"}):
        return source
    return json.dumps(text, ensure_ascii=False)


def _json_type(source: str) -> str | None:
    try:
        return type_of(json.loads(source, parse_constant=_refuse_constant))
    except (ValueError, RecursionError):
        return None


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")
