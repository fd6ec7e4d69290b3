"""Splits a reply into thinking, text and tool calls while it streams.

There is one parser for streamed and whole replies, and its result does not depend on where the
text was cut.
"""

import json
import math
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from inferry.chat.scanner import Reading, Scanner
from inferry.chat.tool_formats import ToolFormat
from inferry.core.events import ToolCallDelta

THINK, END_THINK = "<think>", "</think>"
# Whether the reply may open a thinking block, or the prompt has opened one.
Thinking = Literal["never", "optional", "open"]


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ReplyParser:
    def __init__(
        self,
        thinking: Thinking = "never",
        tools: ToolFormat | None = None,
        names: Collection[str] = (),
        parallel: bool = True,
        exact: bool = False,
    ) -> None:
        """`exact` keeps the white space after any thinking, since a grammar has asked for it."""
        self.cut = False  # Whether a call's arguments are unfinished.
        self._exact = exact
        self.calls = 0
        self.finished = False  # True before the end where one call is all that may be made.
        # The characters of the thinking block, with its tags. It has no end while it is open.
        self.thought: float = 0
        self._fed = 0
        self._names, self._parallel = names, parallel
        self._scanner = Scanner()
        self._parsed = Parsed()
        self._reading = self._read_reply(thinking, tools)

    def feed(self, text: str, *, last: bool = False) -> None:
        self._fed += len(text)
        self._scanner.buffer += text
        self._scanner.ended = last
        next(self._reading, None)

    def take(self) -> Parsed:
        parsed, self._parsed = self._parsed, Parsed()
        return parsed

    def _add_text(self, text: str) -> None:
        self._parsed.text += text

    def _add_reasoning(self, text: str) -> None:
        self._parsed.reasoning += text

    def _add_arguments(self, text: str) -> None:
        calls = self._parsed.calls
        last = calls.pop() if calls and calls[-1].index == self.calls - 1 else None
        last = last or ToolCallDelta(self.calls - 1)
        calls.append(ToolCallDelta(last.index, last.arguments + text, last.id, last.name))

    def _give_back(self) -> None:
        """What was taken for a marker or a call turned out to be text."""
        self._add_text("".join(self._scanner.taken))
        self._scanner.mark()

    def _read_reply(self, thinking: Thinking, tools: ToolFormat | None) -> Reading[None]:
        scanner = self._scanner
        if thinking != "never":
            yield from scanner.skip()
            if (yield from scanner.accept(THINK)) or thinking == "open":
                self.thought = math.inf
                yield from scanner.skip()
                closed = yield from scanner.copy_until(END_THINK, self._add_reasoning)
                if not self._exact:
                    yield from scanner.skip()
                if closed:
                    self.thought = self._fed - len(scanner.buffer)
                scanner.mark()
        if tools:  # Where calls open the reply, the white space before them goes too.
            yield from scanner.skip()
            if (yield from scanner.accept(tools.opening)) or tools.bare:
                yield from self._read_calls(tools)
        self._give_back()
        marker = tools.opening if tools else None
        while not self.finished and (yield from scanner.copy_until(marker, self._add_text)):
            if tools:
                yield from self._read_calls(tools)
                self._give_back()

    def _read_calls(self, tools: ToolFormat) -> Reading[None]:
        """Reads what follows an opening. Whatever it leaves as taken was no call."""
        scanner, before = self._scanner, self.calls
        yield from scanner.skip(tools.prefix)
        while (yield from self._read_call(tools)):
            self.finished = not self._parallel
            if self.finished:
                scanner.mark()
                return
            yield from scanner.skip(",;")
            scanner.mark()
        if self.calls > before and not scanner.taken:
            yield from scanner.skip(tools.suffix)
            if tools.closing:
                yield from scanner.accept(tools.closing)
            yield from scanner.skip()
            scanner.mark()

    def _read_call(self, tools: ToolFormat) -> Reading[bool]:
        """An object is a call once it has shown a name, and its arguments or its end."""
        scanner, before = self._scanner, self.calls
        fields: dict[str, str] = {}
        if not (yield from scanner.accept("{")):
            return False
        while (key := (yield from self._read_key())) is not None:
            key = "arguments" if key == "parameters" else key
            streams = key == "arguments" and (yield from scanner.peek()) == "{"
            if streams and self.calls == before and self._begin_call(tools, fields):
                self.cut = not (yield from scanner.copy_value(self._add_arguments))
            else:
                fields[key] = yield from self._read_value()
        closed = yield from scanner.accept("}")
        # Without a marker, only the arguments tell a call from other JSON that has a name.
        whole = closed and ("arguments" in fields or not tools.bare)
        if whole and self.calls == before and self._begin_call(tools, fields):
            arguments = fields.get("arguments", "null")
            self._add_arguments("{}" if arguments == "null" else _string(arguments) or arguments)
        return self.calls > before

    def _read_key(self) -> Reading[str | None]:
        """Stops at the value."""
        yield from self._scanner.skip(",")
        if (yield from self._scanner.peek()) != '"':
            return None
        key = _string((yield from self._read_value()))
        yield from self._scanner.skip(":")
        return key

    def _read_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._scanner.copy_value(pieces.append)
        return "".join(pieces).strip()

    def _begin_call(self, tools: ToolFormat, fields: dict[str, str]) -> bool:
        name = _string(fields.get("name", ""))
        if not name or (tools.bare and name not in self._names):
            return False
        call_id = tools.call_id(f"call_{secrets.token_hex(12)}")
        self._parsed.calls.append(ToolCallDelta(self.calls, "", call_id, name))
        self.calls += 1
        return True


def _string(source: str) -> str | None:
    """The value of a JSON string; None for any other text."""
    try:
        value: str | None = json.loads(source) if source.startswith('"') else None
        return value and value.encode().decode()  # An escape can spell half a surrogate pair.
    except ValueError:
        return None
