"""From sampled tokens to updates: whole characters, no part of a stop string, and parsed."""

import codecs
from collections import deque
from typing import NamedTuple

import msgspec

from inferry.chat.loop_guard import LoopGuard
from inferry.chat.parser import ReplyParser
from inferry.chat.scanner import possible_start
from inferry.core.events import Update
from inferry.core.results import FinishReason, StopReason, TokenLogprob


class Characters:
    """Decodes tokens' bytes. A character that the last token leaves unfinished never comes out."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.length = 0

    def add(self, data: bytes) -> str:
        text = self._decoder.decode(data)
        self.length += len(text)
        return text

    @property
    def reach(self) -> int:
        """The length, with an unfinished character."""
        return self.length + bool(self._decoder.getstate()[0])


class _Held(NamedTuple):
    token: int
    logprob: TokenLogprob | None
    reach: int  # The token goes out with this many characters.


class Reply:
    """One choice's output. A token is held back as long as any of its text is."""

    def __init__(
        self, choice: int, stops: list[str], parser: ReplyParser, guard: LoopGuard | None = None
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self._stop_reason: StopReason = None
        self._choice, self._stops, self._parser, self._guard = choice, stops, parser, guard
        self._characters = Characters()
        self._text = ""  # Held back.
        self._sent = 0
        self._held: deque[_Held] = deque()
        self._reaches: deque[int] = deque()  # Of the tokens not counted as thinking.

    @property
    def length(self) -> int:
        return self._characters.length

    def add(self, token: int, data: bytes, logprob: TokenLogprob | None = None) -> None:
        """`data` is what the token adds to the text."""
        text = self._characters.add(data)
        self._text += text
        self._held.append(_Held(token, logprob, self._characters.reach))
        self._reaches.append(self._characters.reach)
        # The stop string that ends first wins, as it would if tokens were single characters.
        found = [(at + len(s), at, s) for s in self._stops if (at := self._text.find(s)) >= 0]
        if found:
            _, at, stop = min(found)
            self._cut(at)
            self.finish("stop", stop)
            return
        starts = (possible_start(self._text, stop) for stop in self._stops)
        self._release(min(starts, default=len(self._text)))
        if self._parser.finished:
            self.finish("stop")
        elif self._guard and self._guard.is_looping(text):
            self.finish("stop", "loop")

    def end(self, token: int, logprob: TokenLogprob | None = None) -> None:
        """The model wrote an end token."""
        self._held.append(_Held(token, logprob and msgspec.structs.replace(logprob, part="end"), 0))
        self.finish("stop", token)

    def finish(self, reason: FinishReason, stop_reason: StopReason = None) -> None:
        self._release(len(self._text), last=True)
        # A call that was cut short must not look ready to run.
        whole = self._parser.calls and not self._parser.cut
        called = whole and reason == "stop" and not isinstance(stop_reason, str)
        self.finish_reason = "tool_calls" if called else reason
        self._stop_reason = None if called else stop_reason

    def take(self) -> Update | None:
        """What has become ready since the last call."""
        ready = []
        while self._held and (self.finish_reason or self._held[0].reach <= self._sent):
            ready.append(self._held.popleft())
        parsed = self._parser.take()
        if not (ready or self.finish_reason or parsed.text or parsed.reasoning or parsed.calls):
            return None
        return Update(
            choice=self._choice,
            tokens=[held.token for held in ready],
            text=parsed.text,
            reasoning=parsed.reasoning,
            reasoning_tokens=self._take_thinking(),
            tool_calls=parsed.calls,
            logprobs=[held.logprob for held in ready if held.logprob],
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def _take_thinking(self) -> int:
        """Counts the tokens that have gone out and lie wholly in the thinking block."""
        end = self._parser.thought if self.finish_reason else min(self._parser.thought, self._sent)
        before = len(self._reaches)
        while end and self._reaches and self._reaches[0] <= end:
            self._reaches.popleft()
        return before - len(self._reaches)

    def _release(self, count: int, *, last: bool = False) -> None:
        self._parser.feed(self._text[:count], last=last)
        self._text = self._text[count:]
        self._sent += count

    def _cut(self, at: int) -> None:
        self._text = self._text[:at]
        for index, held in enumerate(list(self._held)):
            if held.logprob and held.logprob.offset >= self._sent + at:
                logprob = msgspec.structs.replace(held.logprob, part="stop")
                self._held[index] = held._replace(logprob=logprob)
