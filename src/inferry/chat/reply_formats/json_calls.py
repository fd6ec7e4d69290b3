"""Calls that are JSON objects, as in `{"name": "f", "arguments": {"a": "x"}}`.

Several formats write them, and differ in what stands around them.
"""

import json
from collections.abc import Collection

from inferry.chat import lark
from inferry.chat.reply_formats.spelling import PastCall
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading, Scanner, Sink
from inferry.core.chat import Tool


def spell(call: PastCall, arguments_key: str = "arguments") -> str:
    return json.dumps({"name": call.name, arguments_key: call.arguments}, ensure_ascii=False)


def rules(tools: list[Tool], arguments_key: str = "arguments") -> list[str]:
    """Lark rules that define `call`, which is one call of any of these tools."""
    lines = ["call: " + " | ".join(f"call_{index}" for index in range(len(tools)))]
    for index, tool in enumerate(tools):
        head = f'{{"name": {lark.literal(tool.name)}, "{arguments_key}": '
        lines.append(f'call_{index}: {lark.literal(head)} {lark.json_arguments(tool)} "}}"')
    return lines


def read(stream: ReplyStream, only_names: Collection[str] | None = None) -> Reading[bool]:
    """Reads and commits calls, with any commas, semicolons and white space around them.

    Returns whether there were some, and the format's closing markers may come next. Give
    `only_names` where no marker has announced a call: then an object counts as one only if it has
    one of these names, and arguments.
    """
    found = False
    yield from stream.skip()
    while (yield from _read_call(stream, only_names)):
        found = True
        stream.commit()
        if stream.finished:
            return False
        yield from stream.skip(",;")
        stream.commit()
    return found and not stream.tentative


def copy_value(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """Streams one JSON value to the sink, unchecked. Returns False if the text ends first."""
    depth = 0
    in_string = False
    escaped = False
    while letter := (yield from scanner.peek()):
        if depth == 0 and not in_string and letter in ",]}":
            return True  # A number or a word has ended.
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


def _read_call(stream: ReplyStream, only_names: Collection[str] | None) -> Reading[bool]:
    """Reads one object, which is a call once it has shown a name, and its arguments or its end."""
    if not (yield from stream.accept("{")):
        return False
    fields: dict[str, str] = {}
    streamed = False  # The name came first, so the arguments could go out as they arrived.
    whole = False
    while (key := (yield from _read_key(stream))) is not None:
        if key == "parameters":
            key = "arguments"
        name = _tool_name(fields, only_names) if key == "arguments" and not streamed else None
        if name and (yield from stream.peek()) == "{":
            streamed = True
            stream.begin_call(name)
            whole = yield from copy_value(stream, stream.add_arguments)
        else:
            fields[key] = yield from _read_value(stream)
    closed = yield from stream.accept("}")
    if streamed:
        if whole:
            stream.end_call()
        return True

    name = _tool_name(fields, only_names)
    lacks_arguments = only_names is not None and "arguments" not in fields
    if not closed or not name or lacks_arguments:
        return False
    arguments = fields.get("arguments", "null")
    stream.begin_call(name)
    # Some models write the arguments as a string that holds JSON.
    stream.add_arguments("{}" if arguments == "null" else _string(arguments) or arguments)
    stream.end_call()
    return True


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


def _tool_name(fields: dict[str, str], only_names: Collection[str] | None) -> str | None:
    name = _string(fields.get("name", ""))
    if only_names is not None and name not in only_names:
        return None
    return name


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
