"""The lines of one column into blocks: paragraphs, headings, lists, code and fields."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from inferry.documents.layer import latex
from inferry.documents.layer.formulas import prose_words
from inferry.documents.layer.lines import Line, runs_leftwards
from inferry.documents.layer.markers import LEADER, MARKER, REFERENCE, SENTENCE_END, TICKS
from inferry.documents.layer.survey import HEADING_SIZE, Survey
from inferry.documents.layer.words import Rectangle, around

Kind = Literal["prose", "code", "form"]

INDENT = 0.6  # Ems.
NARROWEST_WRAP = 11  # Ems. Shorter lines were ended on purpose, as those of an address are.
USUAL_STEP = 1.3  # Ems from one baseline to the next, where the page does not tell.


@dataclass
class Paragraph:
    kind: Kind
    lines: list[Line]


class Paragraphs:
    """Finds where one block ends and the next begins, among the lines of a column."""

    def __init__(self, lines: Sequence[Line], column: Rectangle, survey: Survey) -> None:
        self._lines = lines
        self._column = column
        self._survey = survey
        self._steps = _usual_steps(lines, column)
        self._measures = {line: around(run) for run in self._close_runs() for line in run}

    def __iter__(self) -> Iterator[Paragraph]:
        current: Paragraph | None = None
        for line in self._lines:
            kind = self._kind(line)
            if current and self._continues(current, line, kind):
                current.lines.append(line)
                continue
            if current:
                yield current
            current = Paragraph(kind, [line])
        if current:
            yield current

    def _extra_space(self, above: Line, below: Line) -> float:
        """How much further apart two lines are than those of a paragraph, in ems."""
        size = max(above.size, below.size)
        return (below.baseline - above.baseline) / size - self._steps.get(size, USUAL_STEP)

    def _close_runs(self) -> Iterator[list[Line]]:
        run: list[Line] = []
        for line in self._lines:
            if run and self._extra_space(run[-1], line) > 0.3:
                yield run
                run = []
            run.append(line)
        if run:
            yield run

    def _kind(self, line: Line) -> Kind:
        if any(word.kind in ("field", "tick") for word in line.words) or line.text[0] in TICKS:
            return "form"
        is_monospaced = line.words[0].font.monospaced and line.share("monospaced") > 0.75
        is_heading = line.size >= HEADING_SIZE * self._survey.body_size
        if is_monospaced and not (self._survey.is_typewritten or is_heading):
            return "code"
        return "prose"

    def _continues(self, paragraph: Paragraph, line: Line, kind: Kind) -> bool:
        last = paragraph.lines[-1]
        if paragraph.kind == "code":
            is_like = kind == "code" or (line.words[0].font.monospaced and not prose_words(line))
            is_close = line.baseline - last.baseline < 3.3 * line.size
            return is_like and is_close and abs(line.size - last.size) < 0.1 * last.size
        if "form" in (paragraph.kind, kind):
            return False
        if kind == "code" and not self._wraps_into_code(last, line):
            return False
        return self._is_same_paragraph(paragraph.lines, line)

    def _wraps_into_code(self, last: Line, line: Line) -> bool:
        """Whether a monospaced line is only the end of a sentence, and not a listing."""
        is_indented = line.left - last.left > INDENT * line.size
        if is_indented and self._extra_space(last, line) > 0.17:
            return False
        has_ended = last.text[-1] in ".:" and not last.words[-1].font.monospaced
        return self._is_full(last, line) and not has_ended

    def _is_same_paragraph(self, lines: list[Line], line: Line) -> bool:
        last = lines[-1]
        size, last_text, text = last.size, last.text, line.text
        is_full = self._is_full(last, line)
        is_unfinished = not last_text.endswith(SENTENCE_END)
        goes_on = is_full and is_unfinished and text[0].islower()
        if abs(line.size - size) > (0.2 if goes_on else 0.06) * size or LEADER.search(last_text):
            return False
        if self._extra_space(last, line) > (0.7 if goes_on else 0.17):
            return False
        if _changes_type(last, line) and not goes_on:
            return False
        if len(phrases := last.phrases()) > 1 and phrases[-1].text.isdigit() and not goes_on:
            return False  # An entry in a table of contents.
        if size >= HEADING_SIZE * self._survey.body_size and last.share("bold") == 1:
            return not MARKER.match(text)
        if self._begins_item(lines, line, is_full and is_unfinished):
            return False
        if abs(line.x - last.x) < 0.1 * size < abs(line.left - last.left):  # Centred.
            return is_full or text[0].islower() or size >= HEADING_SIZE * self._survey.body_size
        if _changes_indent(lines, line, is_unfinished) and not goes_on:
            return False
        is_long = last.width > 0.6 * self._column.width
        return is_full or (is_long and is_unfinished and text[0].islower())

    def _begins_item(self, lines: list[Line], line: Line, is_mid_sentence: bool) -> bool:
        first = line.words[0]
        if first.kind == "bullet":
            return True
        if latex.script_of(first, line) == "^" and line.size < self._survey.body_size:
            return True  # A footnote.
        if REFERENCE.match(line.text) and REFERENCE.match(lines[0].text):
            return line.left < lines[0].left + line.size
        if not (marker := MARKER.match(line.text)):
            return False
        is_in_list = MARKER.match(lines[0].text) and line.left < lines[0].left + line.size
        is_plainly_bullet = marker["bullet"] and marker["bullet"] not in "*∗–—−-"
        return bool(is_in_list or is_plainly_bullet or not is_mid_sentence)

    def _is_full(self, line: Line, following: Line) -> bool:
        """Whether the next line's first word would not have fitted on it."""
        measure = self._measures[line]
        if measure.width < 0.6 * self._column.width:
            measure = self._column
        if measure.width < NARROWEST_WRAP * line.size and not following.text[0].islower():
            return line.text.endswith("-") or line.size > self._survey.body_size
        if runs_leftwards(line.words):
            return line.left - measure.left < following.words[-1].width + 2 * line.size
        first_word = following.words[0].right
        for space, word in following.spaced_words()[1:]:
            if space:
                break
            first_word = word.right
        needed = min(first_word - following.left, 0.5 * measure.width)
        return measure.right - line.right < needed + 1.2 * line.size


def _changes_type(above: Line, below: Line) -> bool:
    """Whether one line is all bold or all italic, and the other has no such word."""
    return any({above.share(each), below.share(each)} == {0, 1} for each in ("bold", "italic"))


def _changes_indent(lines: list[Line], line: Line, is_unfinished: bool) -> bool:
    """A paragraph's first line may be indented or hang out, and its others are level."""
    last = lines[-1]
    if runs_leftwards(line.words):
        return last.right - line.right > INDENT * line.size
    shift = (line.left - last.left) / line.size
    if len(lines) > 1:
        return abs(shift) > INDENT
    hangs = (
        is_unfinished
        or MARKER.match(last.text)
        or any(abs(word.left - line.left) < 1 for word in last.words[1:3])
    )
    return shift > INDENT and not hangs


def _usual_steps(lines: Sequence[Line], column: Rectangle) -> dict[float, float]:
    """For each size of type, the ems between the baselines of a paragraph."""
    seen: dict[float, Counter[float]] = {}
    for above, below in pairwise(lines):
        step = round((below.baseline - above.baseline) / above.size, 2)
        is_wrapped = above.width > 0.6 * column.width and not above.text.endswith(SENTENCE_END)
        # Wide spacing is believed only where a sentence plainly runs on.
        widest = 2.6 if below.text[0].islower() else 1.6
        if above.size == below.size and is_wrapped and 0.9 < step < widest:
            seen.setdefault(above.size, Counter())[step] += 1
    return {size: max(steps, key=lambda step: (steps[step], -step)) for size, steps in seen.items()}
