"""From sampled tokens to updates: whole characters, no part of a stop string, and parsed."""

import codecs
from collections import deque
from itertools import compress
from typing import NamedTuple

import msgspec

from inferry.chat.loop_guard import LoopGuard
from inferry.chat.parser import ReplyParser
from inferry.chat.scanner import possible_start
from inferry.core.events import Update
from inferry.core.generation import FinishReason, StopReason, TokenLogprob


class Utf8Decoder:
    """Decodes tokens' bytes. A character that the last token leaves unfinished never comes out."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.length = 0

    def add(self, data: bytes) -> str:
        text = self._decoder.decode(data)
        self.length += len(text)
        return text

    @property
    def length_begun(self) -> int:
        """The length, counting a character of which only the first bytes have come."""
        unfinished, _ = self._decoder.getstate()
        return self.length + 1 if unfinished else self.length


class _HeldToken(NamedTuple):
    """A token that has not been sent."""

    token: int
    logprob: TokenLogprob | None
    text_end: int  # It is sent once this many characters have been released.


class Reply:
    """One choice's output, which takes tokens and gives updates.

    Text that may be the start of a stop string is held back, and the rest is released to the
    parser. A token is held back as long as any of its text is.
    """

    def __init__(
        self,
        choice: int,
        stops: list[str],
        parser: ReplyParser,
        guard: LoopGuard | None = None,
        *,
        include_stop: bool = False,
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self._stop_reason: StopReason = None
        self._choice = choice
        self._stops = stops
        self._include_stop = include_stop
        self._parser = parser
        self._guard = guard
        self._decoder = Utf8Decoder()
        self._held_text = ""
        self._shown: list[bool] = []  # For each held character, whether it is part of the reply.
        self._held_tokens: deque[_HeldToken] = deque()
        self._released = 0  # How many characters have gone to the parser.
        self._uncounted_ends: deque[int] = deque()  # Of the tokens not counted as thinking.

    @property
    def length(self) -> int:
        """How many characters the tokens have spelled."""
        return self._decoder.length

    def add(
        self, token: int, data: bytes, logprob: TokenLogprob | None = None, hidden: str = ""
    ) -> None:
        """Takes a token, and the bytes that it adds to the text.

        `hidden` is the spelling of a special token that adds none. A stop string may have it.
        """
        text = self._decoder.add(data)
        text_end = self._decoder.length_begun
        self._hold(text, shown=True)
        if hidden and any(hidden in stop for stop in self._stops):
            self._hold(hidden, shown=False)
        self._held_tokens.append(_HeldToken(token, logprob, text_end))
        self._uncounted_ends.append(text_end)
        stop = self._first_stop()
        if stop is not None:
            start = self._held_text.index(stop)
            self._cut(start + len(stop) if self._include_stop else start)
            self.finish("stop", stop)
            return
        starts = (possible_start(self._held_text, stop) for stop in self._stops)
        self._release(min(starts, default=len(self._held_text)))
        if self._parser.finished:
            self.finish("stop")
        elif self._guard and self._guard.is_looping(text):
            self.finish("stop", "loop")

    def end(self, token: int, logprob: TokenLogprob | None = None) -> None:
        """Takes an end token."""
        if logprob:
            logprob = msgspec.structs.replace(logprob, part="end")
        self._held_tokens.append(_HeldToken(token, logprob, 0))
        self.finish("stop", token)

    def finish(self, reason: FinishReason, stop_reason: StopReason = None) -> None:
        # Calls that a limit, a stop string or a loop cut short must not look ready to run.
        ended_by_itself = reason == "stop" and not isinstance(stop_reason, str)
        self._release(len(self._held_text), last=True, cut=not ended_by_itself)
        if ended_by_itself and self._parser.has_whole_calls:
            self.finish_reason = "tool_calls"
            self._stop_reason = None
        else:
            self.finish_reason = reason
            self._stop_reason = stop_reason

    def take(self) -> Update | None:
        """What has become ready since the last call."""
        ready = []
        waiting = self._held_tokens
        while waiting and (self.finish_reason or waiting[0].text_end <= self._released):
            ready.append(waiting.popleft())
        parsed = self._parser.take()
        if not (ready or self.finish_reason or parsed.text or parsed.reasoning or parsed.calls):
            return None
        return Update(
            choice=self._choice,
            tokens=[held.token for held in ready],
            text=parsed.text,
            reasoning=parsed.reasoning,
            reasoning_tokens=self._count_thinking_tokens(),
            tool_calls=parsed.calls,
            logprobs=[held.logprob for held in ready if held.logprob],
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def _first_stop(self) -> str | None:
        """The stop string that ends first, as it would if tokens were single characters."""
        found = []
        for stop in self._stops:
            start = self._held_text.find(stop)
            if start >= 0:
                found.append((start + len(stop), start, stop))
        return min(found)[2] if found else None

    def _count_thinking_tokens(self) -> int:
        """How many more of the tokens that have gone out lie wholly in the thinking block."""
        end = self._parser.thinking_length
        if not self.finish_reason:
            end = min(end, self._released)
        count = 0
        while end > 0 and self._uncounted_ends and self._uncounted_ends[0] <= end:
            self._uncounted_ends.popleft()
            count += 1
        return count

    def _hold(self, text: str, *, shown: bool) -> None:
        self._held_text += text
        self._shown += [shown] * len(text)

    def _release(self, count: int, *, last: bool = False, cut: bool = False) -> None:
        text = "".join(compress(self._held_text[:count], self._shown))
        self._parser.feed(text, last=last, cut=cut)
        self._held_text = self._held_text[count:]
        del self._shown[:count]
        self._released += len(text)

    def _cut(self, at: int) -> None:
        """Drops the held text from this place on, and marks the logprobs of its tokens."""
        self._held_text = self._held_text[:at]
        del self._shown[at:]
        text_end = self._released + sum(self._shown)
        for index, held in enumerate(list(self._held_tokens)):
            if held.logprob and held.logprob.offset >= text_end:
                logprob = msgspec.structs.replace(held.logprob, part="stop")
                self._held_tokens[index] = held._replace(logprob=logprob)
