"""Reading text that arrives in pieces, as if it were all there."""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
# A step of a parser. It yields whenever it needs more text, so its caller writes `yield from`.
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
    """A cursor in a text that is still arriving.

    Each step waits until more text could not change its answer, so a parser made of these steps
    gives the same result wherever the text was cut.
    """

    def __init__(self) -> None:
        self.unread = ""
        self.position = 0  # How many characters have been read.
        self.ended = False  # No more text will come.
        self.tentative: list[str] = []  # What has been read since the last `commit`.

    def feed(self, text: str, *, last: bool) -> None:
        self.unread += text
        self.ended = last

    def commit(self) -> None:
        """Says that everything read so far has been understood."""
        self.tentative.clear()

    def advance(self, count: int) -> str:
        """Reads this many characters, which must have arrived."""
        text = self.unread[:count]
        self.unread = self.unread[count:]
        self.position += len(text)
        self.tentative.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character; empty at the end."""
        while not self.unread and not self.ended:
            yield
        return self.unread[:1]

    def accept(self, literal: str) -> Reading[bool]:
        """Reads the literal if it comes next."""
        while self.unread != literal and literal.startswith(self.unread) and not self.ended:
            yield
        if not self.unread.startswith(literal):
            return False
        self.advance(len(literal))
        return True

    def skip(self, characters: str = "") -> Reading[None]:
        """Reads past white space, and past any of these characters."""
        while letter := (yield from self.peek()):
            if not letter.isspace() and letter not in characters:
                return
            self.advance(1)

    def read_until(self, marker: str) -> Reading[str | None]:
        """Reads past the marker, and returns the exact text before it.

        If the text ends first, it reads nothing and returns None.
        """
        searched = 0
        while (at := self.unread.find(marker, searched)) < 0:
            if self.ended:
                return None
            searched = max(0, len(self.unread) - len(marker))
            yield
        text = self.advance(at)
        self.advance(len(marker))
        return text

    def copy_until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Streams text to the sink, up to the marker. Returns False if the text ends first.

        What the sink gets is committed. The marker and the white space before it are read too, but
        stay tentative.
        """
        while (at := self.unread.find(marker)) < 0:
            if self.ended:
                self._copy(len(self.unread), sink)
                return False
            certain = self.unread[: possible_start(self.unread, marker)].rstrip()
            self._copy(len(certain), sink)
            yield
        before = self.unread[:at].rstrip()
        self._copy(len(before), sink)
        self.advance(at - len(before) + len(marker))
        return True

    def copy_rest(self, sink: Sink) -> Reading[None]:
        """Streams all the remaining text to the sink."""
        while (yield from self.peek()):
            self._copy(len(self.unread), sink)

    def _copy(self, count: int, sink: Sink) -> None:
        sink(self.advance(count))
        self.commit()
