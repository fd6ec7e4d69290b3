"""What a reply format reads from, and reports to."""

import math
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import msgspec

from inferry.chat.scanner import Scanner, Sink
from inferry.core.events import ToolCallDelta


@dataclass
class Parsed:
    """What a stretch of a reply has added to each of its parts."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ReplyStream(Scanner):
    """A scanner over one reply, which also collects the thinking, text and calls found in it.

    Whatever is reported may be sent to the client at once, so it cannot be taken back.
    """

    def __init__(self, call_id: Callable[[str], str], *, parallel_calls: bool) -> None:
        super().__init__()
        self.call_count = 0
        self.call_is_open = False  # The last call has begun, and its arguments are unfinished.
        self.finished = False  # The reply must end here, as after the one call that was allowed.
        # How many of the reply's first characters are thinking and its markers.
        self.thinking_length: float = 0
        self._call_id = call_id
        self._parallel_calls = parallel_calls
        self._parsed = Parsed()

    def add_text(self, text: str) -> None:
        self._parsed.text += text

    @property
    def was_cut_here(self) -> bool:
        """Whether the reply was cut off inside whatever is being read."""
        return self.cut and self.ran_out

    def give_back(self, without: Collection[str] = ()) -> None:
        """Reports the tentative text, less these markers, as plain text: it was no call."""
        text = "".join(self.tentative)
        for marker in without:
            text = text.replace(marker, "")
        self.add_text(text)
        self.commit()

    def drop_rest(self) -> None:
        """Forgets the tentative text and the unread: it is markup that was cut off."""
        self.advance(len(self.unread))
        self.commit()

    def copy_last_words(self, sink: Sink) -> None:
        """Reports what was held back as the possible start of a marker, once the text has ended.

        In a reply that was cut off, it may be just that, and then only plain words are kept.
        """
        if not self.cut or self.unread.replace(" ", "").isalpha():
            sink(self.unread)
        self.drop_rest()

    def begin_thinking(self) -> None:
        self.thinking_length = math.inf

    def add_reasoning(self, text: str) -> None:
        self._parsed.reasoning += text

    def end_thinking(self) -> None:
        self.thinking_length = self.position

    def begin_call(self, name: str) -> None:
        call_id = self._call_id(f"call_{secrets.token_hex(12)}")
        self._parsed.calls.append(ToolCallDelta(self.call_count, "", call_id, name))
        self.call_count += 1
        self.call_is_open = True

    def add_arguments(self, text: str) -> None:
        """Adds to the last call's arguments, which are JSON text whatever the model's syntax is."""
        deltas = self._parsed.calls
        if deltas:
            deltas[-1] = msgspec.structs.replace(deltas[-1], arguments=deltas[-1].arguments + text)
        else:
            deltas.append(ToolCallDelta(self.call_count - 1, text))

    def end_call(self) -> None:
        """Says that the last call is whole. If no other may follow, the reply ends here."""
        self.call_is_open = False
        self.finished = not self._parallel_calls

    def take_parsed(self) -> Parsed:
        """What has been reported since the last time."""
        parsed = self._parsed
        self._parsed = Parsed()
        return parsed
