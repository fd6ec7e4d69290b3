"""Maths from the layer itself: fonts tell what is a formula, and positions tell its structure."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from inferry.documents import maths
from inferry.documents.layer.lines import Line
from inferry.documents.layer.words import Word, overlap_across

_GREEK = (
    "αalpha βbeta γgamma δdelta ϵepsilon εvarepsilon ζzeta ηeta θtheta ϑvartheta ιiota κkappa "
    "λlambda μmu νnu ξxi πpi ρrho σsigma τtau υupsilon ϕphi φvarphi χchi ψpsi ωomega ΓGamma "
    "ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΦPhi ΨPsi ΩOmega"
)
_SIGNS = (
    "∑sum ∏prod ∫int ∮oint ⋃bigcup ⋂bigcap √surd ∞infty ∂partial ∇nabla ±pm ∓mp ×times ÷div ·cdot "
    "≤leq ≥geq ≠neq ≈approx ≡equiv ∼sim ∝propto ∈in ∉notin ⊂subset ⊆subseteq ⊃supset ∪cup ∩cap "
    "→rightarrow ←leftarrow ⇒Rightarrow ⇔Leftrightarrow ∀forall ∃exists ∧wedge ∨vee ∘circ ′prime "
    "≃simeq ≲lesssim ≳gtrsim ⊙odot ⋆star ⌈lceil ⌉rceil ⌊lfloor ⌋rfloor "
    "⊗otimes ⊕oplus ⟨langle ⟩rangle ℓell µmu ∆Delta \\backslash"
)
COMMANDS = {entry[0]: entry[1:] for entry in f"{_GREEK} {_SIGNS}".split()}
_FUNCTIONS = "sin cos tan cot sinh cosh tanh log ln exp lim max min sup inf det arg dim gcd"
FUNCTIONS = frozenset(_FUNCTIONS.split())
_SPELLINGS = str.maketrans(
    {sign: f"\\{name} " for sign, name in COMMANDS.items()}
    | {sign: "\\" + sign for sign in "{}%#&_"}
    | {"\ufe01": ""}  # Some fonts mark the large form of an operator so.
    | {"−": "-", "∗": "*", "^": r"\hat{}", "~": r"\sim "}
)
RELATION = re.compile("[=<>≤≥≠≈≡∼∝∈⊂⊆→⇒⇔∑∏∫√]")
_OPERATORS = tuple("=<>≤≥≠≈≡∼∝∈⊂⊆→⇒⇔+−±×÷·/")
_FIGURES = re.compile(rf"[-\d.,;:!|'()\[\]{''.join(_OPERATORS)}]+")
_NO_SCRIPT = re.compile(r"st|nd|rd|th|[®™©*∗†‡§°]+|TM")  # These read well on the line.
_PUNCTUATION = ".,;:"
_ACCENTS = {"\u0302": "hat", "\u0303": "tilde", "\u0304": "bar", "\u0307": "dot", "\u0308": "ddot"}
_ACCENTED = re.compile(rf"(\\[A-Za-z]+ |\w)([{''.join(_ACCENTS)}])")


class Token(NamedTuple):
    """A word of a line, with the space before it."""

    space: str
    word: Word
    script: str  # "^", "_", or nothing for a word on the line.


class Written(NamedTuple):
    """Text in which each formula stands between dollar signs, and those formulas."""

    text: str
    maths: list[str]


def write_line(line: Line) -> Written:
    text, found = "", []
    for tokens, is_maths in _runs(line):
        if not is_maths:
            text += "".join(token.space + token.word.text for token in tokens)
            continue
        latex = _latex(tokens)
        # The sentence's own punctuation stays outside.
        formula = latex.rstrip(_PUNCTUATION)
        if formula.endswith(")") and formula.count(")") > formula.count("(") + formula.count("["):
            formula = formula[:-1]
        opening = "(" if formula.startswith("(") and not set(formula) & set(")]") else ""
        found.append(maths.formula(formula.removeprefix(opening)))
        text += f"{tokens[0].space}{opening}${found[-1]}${latex[len(formula) :]}"
    return Written(text, found)


def write_formula(line: Line) -> str:
    """A line that is all maths, as LaTeX."""
    return _latex(_tokens(line))


def maths_share(line: Line) -> float:
    """The part of a line's width that its formulas take."""
    widths = {True: 0.0, False: 0.0}
    for tokens, is_maths in _runs(line):
        widths[is_maths] += sum(token.word.width for token in tokens)
    return widths[True] / (sum(widths.values()) or 1)


def _tokens(line: Line) -> list[Token]:
    return [Token(space, word, script_of(word, line)) for space, word in line.spaced_words()]


def script_of(word: Word, line: Line) -> str:
    if word.kind != "text" or word.size > 0.87 * line.size or word.font.extension or word.angle:
        return ""
    rise = (line.baseline - word.baseline) / line.size
    if rise > 0.17 and not _NO_SCRIPT.fullmatch(word.text):
        # The second letter of LaTeX's own logo is tucked into the first.
        is_tucked = word.text == "A" and any(
            other is not word and overlap_across(word, other) > 0.2 * line.size
            for other in line.words
            if other.text.endswith("L")
        )
        return "" if is_tucked else "^"
    return "_" if rise < -0.08 else ""


def _runs(line: Line) -> Iterator[tuple[list[Token], bool]]:
    """The line's tokens in runs, and for each whether it is a formula."""
    tokens = _tokens(line)
    if not any(map(_is_surely_maths, tokens)):
        yield tokens, False
        return
    runs: list[list[Token]] = []
    last_may_be_maths = False
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        may_be_maths = _may_be_maths(token, following)
        if may_be_maths and last_may_be_maths and _holds_together(runs[-1][-1], token):
            runs[-1].append(token)
        else:
            runs.append([token])
        last_may_be_maths = may_be_maths
    for run in runs:
        yield run, any(map(_is_surely_maths, run))


def _is_surely_maths(token: Token) -> bool:
    word = token.word
    if word.kind == "latex" or token.script:
        return True
    return word.font.maths and any(letter.isalpha() or letter in "∑∏∫" for letter in word.text)


def _may_be_maths(token: Token, following: Token | None) -> bool:
    word = token.word
    if _is_surely_maths(token) or word.font.maths:
        return True
    if word.kind != "text" or word.font.monospaced:
        return False
    letters = [letter for letter in word.text if letter.isalpha()]
    if not letters:
        return bool(_FIGURES.fullmatch(word.text))
    has_script = following is not None and following.script and not following.space
    is_symbol = word.font.italic or letters[0] in COMMANDS or (word.font.bold and len(letters) == 1)
    return (
        word.text.rstrip("(0123456789") in FUNCTIONS
        or (len(letters) <= 2 and is_symbol)
        or (len(letters) == 1 and bool(has_script))
    )


def _holds_together(before: Token, after: Token) -> bool:
    """Whether two neighbours that could each be maths are in one formula."""
    if after.script:  # After punctuation, it is a footnote's mark.
        return bool(before.script) or not before.word.text.endswith(tuple(_PUNCTUATION))
    if not after.space:
        return True
    if before.word.text.endswith(_OPERATORS) or after.word.text.startswith(_OPERATORS):
        return True
    return not any(
        _FIGURES.fullmatch(token.word.text) and not (token.script or token.word.font.maths)
        for token in (before, after)
    )


def _latex(tokens: list[Token]) -> str:
    latex = ""
    for is_script, group in groupby(tokens, lambda token: bool(token.script)):
        run = list(group)
        if not is_script:
            latex += "".join(token.space + _spell(token.word) for token in run)
            continue
        for script in "_^":
            if words := [token.word for token in run if token.script == script]:
                latex += f"{script}{{{write_formula(Line.of(words))}}}"
    latex = re.sub(r"(\\cdot *){3}", r"\\cdots ", latex)
    return re.sub(r"(\\[A-Za-z]+) +(?![A-Za-z])", r"\1", latex).strip()


def _spell(word: Word) -> str:
    if word.kind == "latex":
        return word.text
    name = word.text.partition("(")[0]
    if name in FUNCTIONS:
        return f"\\{name} {word.text[len(name) :].translate(_SPELLINGS)}"
    # Unicode has whole alphabets of italic and bold letters for maths.
    text = "".join(
        unicodedata.normalize("NFKC", letter) if letter >= "\U0001d400" else letter
        for letter in word.text
    )
    if not (word.font.maths or word.font.italic):
        return re.sub(r"(?<![\\A-Za-z])[A-Za-z]{3,}", r"\\text{\g<0>}", text.translate(_SPELLINGS))
    parts = unicodedata.normalize("NFD", text)
    if _ACCENTED.search(parts):
        marked = parts.translate(_SPELLINGS)
        return _ACCENTED.sub(lambda match: f"\\{_ACCENTS[match[2]]}{{{match[1]}}}", marked)
    return text.translate(_SPELLINGS)
