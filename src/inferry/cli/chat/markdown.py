"""Markdown that is drawn on a terminal while it streams."""

import re

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from inferry.cli.chat import markup
from inferry.cli.terminal import harmless

# A longer line is printed in pieces, so that drawing its end again stays cheap.
LONGEST_PIECE = 1000
FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})\s*([\w+#.-]*)")
SPAN_MARK_OR_SPACE = re.compile(r"`+|\*\*|[\[\] ]")


class MarkdownStream:
    """Draws Markdown as it arrives, at a cost that is linear in its length.

    A finished line is printed once, and scrolls away like any other output. Only the unfinished
    line is drawn again as it grows. The rows of a table wait with it, until their widths are known.
    """

    def __init__(self, console: Console, *, gutter: str = "", style: str = "none") -> None:
        """`gutter` stands before every row, and `style` applies to all of the text."""
        self._console = console
        self._gutter = gutter
        self._style = Style.parse(style)
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._unfinished = ""  # The source of the last line, or of its last piece.
        self._carried: markup.Line | None = None  # The last row of that line's earlier pieces.
        self._table: list[str] = []
        self._fence = ""  # What opened the code block that the text is in.
        self._highlighter = markup.CodeHighlighter("")
        self._is_in_list = False
        self._has_begun = False
        self._owes_blank_line = False

    def write(self, text: str) -> None:
        *finished, last = harmless(text).split("\n")
        with self._console:  # One write to the terminal, so that nothing flickers.
            self._live.start()
            self._live.update(Segments([]), refresh=True)
            for part in finished:
                self._extend_line(part)
                self._finish_line()
            self._extend_line(last)
            self._live.update(Segments(self._preview()), refresh=True)

    def close(self) -> None:
        """Prints what is unfinished, and leaves the cursor at the start of a line."""
        with self._console:
            self._live.update(Segments([]), refresh=True)
            try:
                if self._unfinished or self._carried:
                    self._finish_line()
                self._finish_table()
            finally:
                self._live.stop()

    @property
    def _width(self) -> int:
        return max(1, self._console.width - len(self._gutter))

    def _extend_line(self, text: str) -> None:
        """Adds to the unfinished line, and prints all but its end once it is too long."""
        source = self._unfinished + text
        start = 0
        while len(source) - start > LONGEST_PIECE:
            self._finish_table()
            end = start + _place_to_cut(source[start : start + LONGEST_PIECE])
            line = self._styled(source[start:end], is_final=False)
            *rows, last = self._wrapped(line)
            self._print(_with_margins(line, rows))
            first_margin = line.margin if rows else line.first_margin
            self._carried = line._replace(text=last, first_margin=first_margin)
            if source[end - 1] == " " and not last.plain.endswith(" "):
                last.append(" ")
            start = end
        self._unfinished = source[start:]

    def _finish_line(self) -> None:
        source = self._unfinished
        self._unfinished = ""
        is_whole = self._carried is None
        if is_whole and not self._fence and source.lstrip().startswith("|"):
            self._table.append(source)
            return
        self._finish_table()
        if is_whole and not self._fence and not source.strip():
            self._owes_blank_line = self._has_begun
            return
        line = self._styled(source, is_final=True)
        self._carried = None
        if line.is_code and is_whole and not self._gutter:
            self._print([line.text])  # The terminal wraps it, so a copy of it has no new breaks.
        else:
            self._print(_with_margins(line, self._wrapped(line)))
        if is_whole:
            self._follow_blocks(source)

    def _follow_blocks(self, source: str) -> None:
        """Notes whether a finished line opens or closes a code block or a list."""
        if self._fence:
            if self._closes_fence(source):
                self._fence = ""
        elif fence := FENCE.match(source):
            self._fence = fence[1]
            self._highlighter = markup.CodeHighlighter(fence[2])
        elif not self._is_indented_code(source):
            is_item = markup.ITEM.match(source) is not None
            self._is_in_list = is_item or (self._is_in_list and source[0].isspace())

    def _closes_fence(self, source: str) -> bool:
        marks = source.strip()
        return marks.startswith(self._fence) and not marks.strip(self._fence[0])

    def _is_indented_code(self, source: str) -> bool:
        return source.startswith(("    ", "\t")) and not self._is_in_list

    def _styled(self, source: str, *, is_final: bool) -> markup.Line:
        if carried := self._carried:
            more = Text(source) if carried.is_code else markup.inline(source)
            return carried._replace(text=carried.text + more)
        is_fence = self._closes_fence(source) if self._fence else FENCE.match(source)
        if is_fence:
            return markup.Line(Text(source, "dim"), Text(), Text(), is_code=True)
        if self._fence:
            return self._highlighter.line(source, is_final=is_final)
        if self._is_indented_code(source):
            return markup.Line(Text(source), Text(), Text(), is_code=True)
        return markup.prose_line(source, self._width)

    def _finish_table(self) -> None:
        lines = self._table
        self._table = []
        if table := markup.table(lines, self._width):
            options = self._console.options.update(width=self._width)
            for row in self._console.render_lines(table, options, pad=False):
                self._print([Text.assemble(*((part.text, part.style or "") for part in row))])
            return
        for source in lines:
            line = markup.prose_line(source, self._width)
            self._print(_with_margins(line, self._wrapped(line)))

    def _wrapped(self, line: markup.Line) -> list[Text]:
        width = max(self._width - line.margin.cell_len, self._width // 2, 2)
        return list(line.text.wrap(self._console, width, overflow="fold"))

    def _preview(self) -> list[Segment]:
        """What is not printed yet, or as much of its end as fits on the screen."""
        most = max(1, self._console.height - 2)
        rows = [Text(source.expandtabs(4), "dim") for source in self._table[-most:]]
        if self._unfinished.strip() or self._carried:
            line = self._styled(self._unfinished, is_final=False)
            rows += _with_margins(line, self._wrapped(line))
        if rows and self._owes_blank_line:
            rows.insert(0, Text())
        return self._segments(rows[-most:])

    def _print(self, rows: list[Text]) -> None:
        if not rows:
            return
        if self._owes_blank_line:
            rows = [Text(), *rows]
        self._owes_blank_line = False
        self._has_begun = True
        self._console.print(Segments(self._segments(rows)), crop=False)

    def _segments(self, rows: list[Text]) -> list[Segment]:
        segments = []
        for row in rows:
            segments.append(Segment(self._gutter))
            # A row's own style is lost in rendering, unless it is that of a span.
            segments += Text.assemble(row).render(self._console)
            segments.append(Segment.line())
        return list(Segment.apply_style(segments, self._style))


def _with_margins(line: markup.Line, rows: list[Text]) -> list[Text]:
    return [
        Text.assemble(line.margin if index else line.first_margin, row)
        for index, row in enumerate(rows)
    ]


def _place_to_cut(source: str) -> int:
    """After the last space that lies in no code span, bold text or link; or else at the end."""
    place = 0
    open_spans: set[str] = set()
    for match in SPAN_MARK_OR_SPACE.finditer(source):
        mark = match[0]
        if mark == "[":
            open_spans.add(mark)
        elif mark == "]":
            open_spans.discard("[")
        elif mark != " ":
            open_spans ^= {mark}
        elif not open_spans:
            place = match.end()
    return place if place > len(source) // 2 else len(source)
