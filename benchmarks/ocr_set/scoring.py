"""How far a reader's text is from the truth. Every reader's text gets the same treatment."""

import html
import re
import unicodedata
from collections import Counter
from typing import NamedTuple

from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

DAMAGED_SHARE = 0.1  # A line is damaged when more than this share of it is wrong.
ADDED_CHARACTERS = 30  # So much text that the page lacks counts as a damaged line too.


class Score(NamedTuple):
    characters: int
    errors: int
    changed: bool  # Some line is not there to the character.
    damaged: bool


def plain(text: str) -> str:
    """Without the markup of Markdown, HTML and LaTeX, and with single spaces."""
    text = re.sub(r"<!--.*?-->|</?su[bp]>", "", text, flags=re.DOTALL)
    text = html.unescape(re.sub(r"</?\w[^<>]*>", " ", text))
    text = re.sub(r"\$([^$\n]+)\$", lambda maths: "".join(maths[1].split()), text)
    text = re.sub(r"^[-|: ]+$", "", text, flags=re.MULTILINE)  # The rule of a table.
    text = re.sub(r"[#*_^{}$\\`]", "", text).replace("|", " ")
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    return re.sub(r" ?([=+]) ?", r"\1", text)


def score(lines: list[str], reading: str) -> Score:
    lines = [_close_up_formulas(plain(line)) for line in lines]
    truth, text = " ".join(lines), _close_up_formulas(plain(reading))
    wrong = [line for line in lines if line not in text]
    worst = min((fuzz.partial_ratio(line, text) / 100 for line in wrong), default=1)
    damaged = worst < 1 - DAMAGED_SHARE or abs(len(text) - len(truth)) > ADDED_CHARACTERS
    return Score(len(truth), Levenshtein.distance(truth, text), bool(wrong) or damaged, damaged)


def _close_up_formulas(text: str) -> str:
    """The factors of a product may be written with a space between them, or with none."""
    return re.sub(r"(?<=[=+][a-z]) ", "", text)


def missing_characters(reference: str, reading: str) -> tuple[int, int]:
    """How many letters and digits the reference has, and how many of them the reading lacks.

    Order does not count, since two readers may both be right about a real page's.
    """
    wanted, found = (
        Counter(filter(str.isalnum, unicodedata.normalize("NFKC", text)))
        for text in (reference, reading)
    )
    return wanted.total(), (wanted - found).total()
