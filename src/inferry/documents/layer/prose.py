"""Lines into running text, with the words that their ends divide made whole again."""

import re
import unicodedata
from collections.abc import Container, Iterable, Sequence

from inferry.documents.layer.latex import Written, write_line
from inferry.documents.layer.lines import Line
from inferry.documents.layer.words import Word

_HYPHENS = "-‐"
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_REST_OF_ADDRESS = re.compile(r"[a-z\d][\w-]+[./]\w|(?:com|org|net|edu|gov|html?|pdf)\b")
_LONGEST_WORD = 60


def vocabulary(words: Iterable[Word]) -> set[str]:
    """The words in lower case, with those that have a hyphen both whole and in pairs of parts."""
    found = set(_WORD.findall(" ".join(word.text for word in words).lower()))
    compounds = [word.split("-") for word in found if "-" in word]
    return found | {f"{a}-{b}" for parts in compounds for a, b in zip(parts, parts[1:])}  # noqa: B905, RUF007


def write(lines: Sequence[Line], known: Container[str]) -> Written:
    """`known` has the document's words, which tell a compound's hyphen from the typesetter's."""
    pieces: list[str] = []
    formulas: list[str] = []
    for line in lines:
        text, found = write_line(line)
        if pieces:
            pieces[-1] = _end_line(pieces[-1], text, known, line)
        pieces.append(text)
        formulas += found
    return Written("".join(pieces), list(dict.fromkeys(formulas)))


def _end_line(text: str, following: str, known: Container[str], next_line: Line) -> str:
    """The line's text as it stands before the next line's."""
    last = text[-_LONGEST_WORD:].rpartition(" ")[2]
    if _is_wide(text[-1]) and _is_wide(following[0]):  # Chinese and Japanese have no spaces.
        return text
    is_address = _is_broken_address(last, following, next_line)
    if len(last) < 2 or not (last[-1] in _HYPHENS + "–—" or is_address):
        return text + " "
    before = re.search(r"[^\W\d_]+$", last[:-1])
    after = re.match(r"[^\W\d_]+", following)
    if is_address or last[-1] not in _HYPHENS or not (before and after):
        return text
    start, end = before[0].lower(), after[0].lower()
    if start + end in known:
        return text[:-1]
    if end in ("and", "or", "und", "oder"):  # As in "pre- and post-war".
        return text + " "
    is_compound = (
        f"{start}-{end}" in known
        or (after[0][0].isupper() and not before[0].isupper())
        or len(start) < 2
        or "-" in last[:-1]
    )
    return text if is_compound else text[:-1]


def _is_broken_address(last: str, following: str, next_line: Line) -> bool:
    """Whether a web address goes on in the next line. `last` is the word before that line."""
    if last.endswith(("http:", "https:", "ftp:")):
        return following.startswith("//")
    if "://" not in last:
        return False
    if last[-1] == "." and _REST_OF_ADDRESS.match(following):
        return True
    return last[-1] in "/_" or next_line.words[0].font.monospaced


def _is_wide(letter: str) -> bool:
    is_korean = "\uac00" <= letter <= "\ud7af"
    return unicodedata.east_asian_width(letter) in "WF" and not is_korean


def write_code(lines: Sequence[Line]) -> str:
    """Lines of a monospaced font, with their indents, their columns and their empty lines."""
    words = [word for line in lines for word in line.words if word.font.monospaced]
    widths = sorted(word.width / len(word.text) for word in words)
    letter_width = max(widths[len(widths) // 2], 0.1)
    left = min(line.left for line in lines)
    rows: list[str] = []
    for index, line in enumerate(lines):
        if index and line.baseline - lines[index - 1].baseline > 1.9 * line.size:
            rows.append("")
        row, reach = "", left
        for space, word in line.spaced_words():
            spaces = min(round((word.left - reach) / letter_width), 200)
            row += " " * max(spaces, len(space)) + word.text
            reach = word.right
        rows.append(row)
    return "\n".join(rows)
