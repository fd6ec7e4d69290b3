"""Reading text that arrives in pieces, as if it were all there."""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
# A reading step. It yields whenever it needs more text.
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


def possible_start(text: str, marker: str) -> int:
    """Where the text's end may be the beginning of the marker; the text's length if nowhere."""
    at = max(0, len(text) - len(marker) + 1)
    while (at := text.find(marker[0], at)) >= 0:
        if marker.startswith(text[at:]):
            return at
        at += 1
    return len(text)


class Scanner:
    def __init__(self) -> None:
        self.buffer = ""
        self.ended = False
        self.taken: list[str] = []  # Since the last `mark`.

    def mark(self) -> None:
        self.taken.clear()

    def take(self, count: int) -> str:
        text, self.buffer = self.buffer[:count], self.buffer[count:]
        self.taken.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character; empty at the end."""
        while not self.buffer and not self.ended:
            yield
        return self.buffer[:1]

    def accept(self, literal: str) -> Reading[bool]:
        """Takes the literal if it comes next."""
        while self.buffer != literal and literal.startswith(self.buffer) and not self.ended:
            yield
        return self.buffer.startswith(literal) and bool(self.take(len(literal)))

    def skip(self, characters: str = "") -> Reading[None]:
        """Takes white space, and these characters."""
        while (letter := (yield from self.peek())) and (letter.isspace() or letter in characters):
            self.take(1)

    def copy_until(self, marker: str | None, sink: Sink) -> Reading[bool]:
        """Hands on text up to the marker and the white space before it, both of which are taken.

        Returns False if the text ends first.
        """
        while marker is None or (at := self.buffer.find(marker)) < 0:
            safe = len(self.buffer)
            if marker and not self.ended:
                safe = len(self.buffer[: possible_start(self.buffer, marker)].rstrip())
            sink(self.take(safe))
            self.mark()
            if self.ended:
                return False
            yield
        sink(self.take(len(self.buffer[:at].rstrip())))
        self.mark()
        self.take(self.buffer.index(marker) + len(marker))
        return True

    def copy_value(self, sink: Sink) -> Reading[bool]:
        """Hands on one JSON value, without checking it. Returns False if the text ends first."""
        depth, quoted, escaped = 0, False, False
        while letter := (yield from self.peek()):
            if not depth and not quoted and letter in ",]}":
                return True
            sink(self.take(1))
            if escaped:
                escaped = False
            elif quoted:
                escaped, quoted = letter == "\\", letter != '"'
            else:
                quoted = letter == '"'
                depth += (letter in "[{") - (letter in "]}")
            if not depth and not quoted and letter in '"]}':
                return True
        return False
