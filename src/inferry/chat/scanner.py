"""Reading text that arrives in pieces, as if it were all there."""

from collections.abc import Callable, Collection, Generator, Sequence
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
        self.cut = False  # The text was ended by a limit or a stop string, and not by the model.
        self.ran_out = False  # A step has needed more text than there was.
        self.tentative: list[str] = []  # What has been read since the last `commit`.

    def feed(self, text: str, *, last: bool, cut: bool = False) -> None:
        self.unread += text
        self.cut = cut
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

    def peek(self, offset: int = 0) -> Reading[str]:
        """The next character, or the one so far after it; empty past the end."""
        while len(self.unread) <= offset:
            if self.ended:
                self.ran_out = True
                return ""
            yield
        return self.unread[offset]

    def accept(self, literal: str) -> Reading[bool]:
        """Reads the literal if it comes next."""
        if not (yield from self._has_at(0, literal)):
            return False
        self.advance(len(literal))
        return True

    def sees(self, words: Sequence[str]) -> Reading[bool]:
        """Whether these words come next, with any white space before each."""
        return (yield from self._end_of(words)) is not None

    def accept_words(self, words: Sequence[str]) -> Reading[bool]:
        """Reads these words, with any white space before each, if all of them come next."""
        end = yield from self._end_of(words)
        if end is None:
            return False
        self.advance(end)
        return True

    def skip(self, characters: str = "") -> Reading[None]:
        """Reads past white space, and past any of these characters."""
        yield from self.read_while(lambda letter: letter.isspace() or letter in characters)

    def read_while(self, belongs: Callable[[str], bool]) -> Reading[str]:
        """Reads characters for as long as they pass the test."""
        count = 0
        while (letter := (yield from self.peek(count))) and belongs(letter):
            count += 1
        return self.advance(count) if count else ""

    def copy_until(
        self, markers: Collection[str], sink: Sink, *, trim: bool = True
    ) -> Reading[str | None]:
        """Streams text to the sink up to the first of the markers, and returns that one, unread.

        What the sink gets is committed. With `trim`, the white space before the marker is read but
        stays tentative. If the text ends first, the result is None, and what might have begun a
        marker stays unread.
        """
        trim = trim and bool(markers)  # With none to come, white space need not wait.
        while True:
            at, marker = _first_marker(self.unread, markers)
            starts = (possible_start(self.unread, each) for each in markers)
            doubtful = min(starts, default=len(self.unread))
            if marker is not None and (at < doubtful or (self.ended and not self.cut)):
                length = len(self.unread[:at].rstrip()) if trim else at
                self._copy(length, sink)
                self.advance(at - length)
                return marker
            if self.ended:
                self._copy(doubtful, sink)
                self.ran_out = True
                return None
            certain = self.unread[: min(at, doubtful)]
            self._copy(len(certain.rstrip() if trim else certain), sink)
            yield

    def copy_rest(self, sink: Sink) -> Reading[None]:
        """Streams all the remaining text to the sink."""
        while (yield from self.peek()):
            self._copy(len(self.unread), sink)

    def _copy(self, count: int, sink: Sink) -> None:
        if count:
            sink(self.advance(count))
        self.commit()

    def _has_at(self, offset: int, literal: str) -> Reading[bool]:
        while not self.unread.startswith(literal, offset):
            if not literal.startswith(self.unread[offset : offset + len(literal)]):
                return False
            if self.ended:
                self.ran_out = True
                return False
            yield
        return True

    def _end_of(self, words: Sequence[str]) -> Reading[int | None]:
        at = 0
        for word in words:
            while (yield from self.peek(at)).isspace():
                at += 1
            if not (yield from self._has_at(at, word)):
                return None
            at += len(word)
        return at


def _first_marker(text: str, markers: Collection[str]) -> tuple[int, str | None]:
    """Where the first marker begins, and which it is. Of two at one place, the longer counts."""
    found = [(text.find(each), -len(each), each) for each in markers if each in text]
    if not found:
        return len(text), None
    at, _, marker = min(found)
    return at, marker
