"""Arguments that are JSON, and calls that are JSON as a whole."""

import json
from dataclasses import dataclass

from inferry.chat import lark
from inferry.chat.reply_formats.syntax import markup
from inferry.chat.reply_formats.syntax.calls import Arguments, Call, PastCall, Tools
from inferry.chat.reply_formats.syntax.rules import Rules
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading, Scanner, Sink
from inferry.core.chat import Tool


class JsonArguments(Arguments):
    """`{"a": "x"}`"""

    opening = "{"

    def read(self, stream: ReplyStream, tool: Tool) -> Reading[bool]:
        yield from stream.skip()
        return (yield from copy_value(stream, stream.add_arguments))

    def rule(self, tool: Tool, rules: Rules) -> str:
        return lark.json_arguments(tool)

    def spell(self, call: PastCall) -> str:
        return json.dumps(call.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class JsonCall(Call):
    """`{"name": "f", "arguments": {"a": "x"}}`, which is read with its keys in any order."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    first_member: str = ""  # The markup of one that comes before the name, with its comma.
    last_member: str = ""  # The same for one that may come after the arguments.
    tail: str = ""
    compact: bool = False  # No space follows a colon or a comma.
    # Where no marker announces a call, only a known tool's name and arguments make an object one.
    unmarked: bool = False
    head = "{"

    @property
    def tokens(self) -> list[str]:
        return markup.tokens(self.tail)

    def read(self, stream: ReplyStream, tools: Tools) -> Reading[bool]:
        if not (yield from self._read_object(stream, tools)):
            return False
        if not stream.finished:
            yield from markup.read_closing(stream, self.tail)
        return True

    def _read_object(self, stream: ReplyStream, tools: Tools) -> Reading[bool]:
        """An object is a call once it has shown a name, and its arguments or its end."""
        if not (yield from stream.accept_words(["{"])):
            return False
        name = None
        arguments = None
        streamed = False  # The name came first, so the arguments could go out as they arrived.
        whole = False
        while (key := (yield from _read_key(stream))) is not None:
            is_arguments = key in (self.arguments_key, "arguments", "parameters") and not streamed
            if is_arguments and name and (yield from stream.peek()) == "{":
                streamed = True
                stream.begin_call(name)
                whole = yield from copy_value(stream, stream.add_arguments)
                continue
            value = yield from _read_value(stream)
            if is_arguments:
                arguments = value
            elif key == self.name_key:
                name = _string(value)
                if self.unmarked and name not in tools and not streamed:
                    return False
        closed = yield from stream.accept("}")
        if streamed:
            if whole:
                stream.end_call()
            return True

        if not closed or not name or (self.unmarked and arguments is None):
            return False
        stream.begin_call(name)
        if arguments is None or arguments == "null":
            arguments = "{}"
        stream.add_arguments(_string(arguments) or arguments)  # Some models quote the object.
        stream.end_call()
        return True

    def rule(self, tool: Tool, rules: Rules) -> str:
        head = f'{{{self.first_member}"{self.name_key}": $name, "{self.arguments_key}": '
        if self.compact:
            head = head.replace(" ", "")
        start = rules.markup(head, name=lark.literal(tool.name))  # The name is a JSON string.
        last = f"({rules.markup(self.last_member)})?" if self.last_member else ""
        arguments = rules.shared(tool.name, lambda: lark.json_arguments(tool))
        return f"{start} {arguments} {last} {rules.markup('}' + self.tail)}"

    def spell(self, call: PastCall, index: int) -> str:
        first = markup.spell(self.first_member, id=call.id, index=str(index))
        members = {self.name_key: call.name, self.arguments_key: call.arguments}
        separators = (",", ":") if self.compact else None
        rest = json.dumps(members, ensure_ascii=False, separators=separators).removeprefix("{")
        return "{" + first + rest + markup.spell(self.tail)


def copy_value(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """Streams one JSON value to the sink, unchecked. Returns False if the text ends first."""
    depth = 0
    in_string = False
    escaped = False
    while letter := (yield from scanner.peek()):
        if depth == 0 and not in_string and letter in ",]}":
            return True  # A number or a word has ended.
        if letter == "<" and not in_string:
            return False  # The model has gone on to its closing markup too soon.
        sink(scanner.advance(1))
        if escaped:
            escaped = False
        elif letter == '"':
            in_string = not in_string
        elif in_string:
            escaped = letter == "\\"
        elif letter in "[{":
            depth += 1
        elif letter in "]}":
            depth -= 1
        if depth == 0 and not in_string and letter in '"]}':
            return True
    return False


def _read_key(scanner: Scanner) -> Reading[str | None]:
    """Reads up to the next key's value. Returns None if no key comes next."""
    yield from scanner.skip(",")
    if (yield from scanner.peek()) != '"':
        return None
    source = yield from _read_value(scanner)
    yield from scanner.skip(":")
    return _string(source)


def _read_value(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from copy_value(scanner, pieces.append)
    return "".join(pieces).strip()


def _string(source: str) -> str | None:
    """The value of a JSON string; None for any other text."""
    if not source.startswith('"'):
        return None
    try:
        value: str = json.loads(source)
        value.encode()  # It fails where an escape spells half a surrogate pair.
    except ValueError:
        return None
    return value


def escaping(sink: Sink) -> Sink:
    """A sink for the inside of a JSON string."""
    return lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])
