"""Showing a reply while it streams: its text on stdout, and its thinking on stderr."""

import sys
from typing import TYPE_CHECKING, TextIO

from inferry.cli import terminal
from inferry.core.events import Update
from inferry.core.generation import Generation

if TYPE_CHECKING:
    from inferry.cli.chat.markdown import MarkdownStream


class PlainStream:
    """Writes text as it is. `is_guarded` replaces what a terminal would act on."""

    def __init__(self, file: TextIO, *, is_guarded: bool) -> None:
        self._file = file
        self._is_guarded = is_guarded

    def write(self, text: str) -> None:
        self._file.write(terminal.harmless(text) if self._is_guarded else text)
        self._file.flush()

    def close(self) -> None:
        self.write("\n")


class ReplyDisplay:
    """Shows one reply: as Markdown on a terminal, and elsewhere exactly as the model wrote it."""

    def __init__(self, *, is_markdown: bool = True) -> None:
        self._is_markdown = is_markdown
        self._text: MarkdownStream | PlainStream | None = None
        self._thinking: MarkdownStream | PlainStream | None = None

    def show(self, event: object) -> None:
        if not isinstance(event, Update):
            return
        if event.reasoning:
            if sys.stdout.isatty():  # In a pipe, the text may go on later with no break of ours.
                self._end_text()
            self._thinking = self._thinking or self._open_thinking()
            self._thinking.write(event.reasoning)
        if event.text:
            self._end_thinking()
            self._text = self._text or self._open_text()
            self._text.write(event.text)

    def close(self) -> None:
        self._end_thinking()
        self._end_text()

    def _end_text(self) -> None:
        if self._text:
            self._text.close()
            self._text = None

    def _end_thinking(self) -> None:
        if self._thinking:
            self._thinking.close()
            self._thinking = None
            terminal.note("")

    def _open_text(self) -> "MarkdownStream | PlainStream":
        if self._is_markdown and terminal.can_draw_on(sys.stdout):
            return _markdown_on(sys.stdout)
        return PlainStream(sys.stdout, is_guarded=sys.stdout.isatty())

    def _open_thinking(self) -> "MarkdownStream | PlainStream":
        if not terminal.can_draw_on(sys.stderr):
            return PlainStream(sys.stderr, is_guarded=True)
        stream = _markdown_on(sys.stderr, gutter="│ ", style="dim")
        stream.write("*Thinking*\n")
        return stream


def _markdown_on(file: TextIO, gutter: str = "", style: str = "none") -> "MarkdownStream":
    from rich.console import Console  # A pipe need not wait for these.

    from inferry.cli.chat.markdown import MarkdownStream

    return MarkdownStream(Console(file=file, force_terminal=True), gutter=gutter, style=style)


def describe_speed(result: Generation) -> str:
    usage = result.usage
    prefill = (usage.prompt_tokens - usage.cached_tokens) / (result.timings.prefill or 1)
    line = f"{usage.prompt_tokens} prompt tokens at {prefill:.0f}/s, {usage.completion_tokens} new"
    if usage.completion_tokens > 1:
        line += f" at {(usage.completion_tokens - 1) / result.timings.decode:.1f}/s"
    if usage.drafted_tokens:
        line += f"; {usage.accepted_tokens} of {usage.drafted_tokens} drafted tokens accepted"
    if result.finish_reason == "length":
        line += "; cut short by the token limit"
    if result.stop_reason == "cancelled":
        line += "; stopped"
    return line
