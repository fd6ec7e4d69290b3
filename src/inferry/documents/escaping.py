"""Text that was read, spelled so that it stays text: it cannot become markup, a link or HTML.

Inline maths stays LaTeX. A viewer that knows no maths reads it as Markdown, so it is made harmless
for both kinds of viewer, with changes that LaTeX ignores wherever there are such.
"""

import re
from collections.abc import Callable, Collection
from functools import partial

from inferry.documents.maths import split

# A character that would be markup anywhere in a line.
_MARKUP = (
    r"[`*~$]"  # Code, emphasis, strikethrough and maths.
    r"|\\(?=[^\w\s]|_|$)"  # A backslash that would escape something.
    r"|<(?=[A-Za-z/!?]|[^\s<>@]*@)"  # An HTML tag, or a link to an email address.
    r"|&(?=#?\w+;)"  # An HTML entity.
    r"|\](?=[(\[:])"  # A link.
    r"|(?<!\w)_|_(?!\w)|(?<=_)_|_(?=_)"  # Emphasis, which one underscore within a word is not.
)
_IN_MARKDOWN = re.compile(_MARKUP, re.M)
_IN_HTML = re.compile(rf"[<>&]|{_MARKUP}", re.M)  # Some viewers read Markdown within HTML.
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
# At the start of a line, what comes before a character that would open a block.
_OPENS_A_BLOCK = re.compile(
    r"^(?:"
    r"[0-9]{1,9}(?=[.)](?:\s|$))"  # An item of a numbered list.
    r"|(?=#{1,6}(?:\s|$)|>|[-+](?:\s|$))"  # A heading, a quotation or a bullet.
    r"|(?=[-=:|][-=:| \t]*$|\|)"  # A rule, or a line of a table.
    r"|(?=\[[ xX]\])"  # A checkbox.
    r")",
    re.M,
)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b\x7f]")  # Those that are no kind of white space.
_COMMAND = re.compile(r"\\([A-Za-z]+|.|$)")
# With these, KaTeX or MathJax makes links, styles and attributes, or commands that do.
_ACTIVE_COMMANDS = frozenset([
    "href", "url", "includegraphics", "htmlClass", "htmlId", "htmlStyle", "htmlData", "class",
    "cssId", "style", "data", "bbox", "unicode", "mmlToken", "require", "csname", "def", "gdef",
    "edef", "xdef", "let", "futurelet", "newcommand", "renewcommand", "providecommand",
    "newenvironment", "renewenvironment", "DeclareMathOperator",
])  # fmt: skip
# A space after one of these keeps it from beginning a tag, a link, an entity or a closing `$$`.
_NEEDS_A_SPACE = re.compile(r"<(?!\s)|\](?=[(\[])|&(?=#?\w+;)|\$(?=\$)")


def without_controls(text: str) -> str:
    return _CONTROL.sub("", text)


def one_line(text: str) -> str:
    return " ".join(without_controls(text).split())


def paragraph(text: str, maths: Collection[str]) -> str:
    """It keeps its lines."""
    lines = (line.strip() for line in without_controls(text).splitlines())
    escaped = _escape("\n".join(lines).strip(), maths, _as_markdown, _inline_latex)
    return _OPENS_A_BLOCK.sub(r"\g<0>\\", escaped)


def heading(text: str, maths: Collection[str]) -> str:
    escaped = _escape(one_line(text), maths, _as_markdown, _inline_latex)
    return escaped[:-1] + r"\#" if escaped.endswith("#") else escaped  # It would close the heading.


def markdown_cell(text: str, maths: Collection[str]) -> str:
    def latex(formula: str) -> str:
        without_bars = re.sub(r"\\.|\|", _name_of_bar, formula)
        return _inline_latex(without_bars)

    return _escape(one_line(text), maths, _as_markdown, latex).replace("|", r"\|")


def html_cell(text: str, maths: Collection[str]) -> str:
    def latex(formula: str) -> str:
        return re.sub("[<>&]", _entity, _inline_latex(formula))

    return _escape(one_line(text), maths, partial(_IN_HTML.sub, _entity), latex)


def display_formula(latex: str) -> str:
    """A model may have put its own delimiters around it."""
    latex = one_line(latex)
    if latex.startswith(r"\[") and latex.endswith(r"\]"):
        latex = latex[2:-2]
    latex = _harmless_latex(latex.strip("$ "))
    return f"$${latex}$$" if latex else ""


def _escape(
    text: str, maths: Collection[str], as_text: Callable[[str], str], as_latex: Callable[[str], str]
) -> str:
    pieces = split(text, maths)
    parts = []
    for index, piece in enumerate(pieces):
        is_last = index + 1 == len(pieces)
        if piece.is_maths:
            touches_next = not is_last and pieces[index + 1].is_maths  # `$$` would mean another.
            parts.append(f"${as_latex(piece.text)}$" + (" " if touches_next else ""))
        elif is_last:
            parts.append(as_text(piece.text))
        else:
            # The formula that follows might complete an email address, so assume that it does.
            parts.append(as_text(piece.text + "@").removesuffix("@"))
    return "".join(parts)


def _as_markdown(text: str) -> str:
    return _IN_MARKDOWN.sub(r"\\\g<0>", text)


def _entity(match: re.Match[str]) -> str:
    return _ENTITIES.get(match[0]) or f"&#{ord(match[0])};"


def _name_of_bar(match: re.Match[str]) -> str:
    return {"|": r"\vert{}", r"\|": r"\Vert{}"}.get(match[0], match[0])


def _inline_latex(latex: str) -> str:
    """Most viewers take no formula that begins or ends with a space."""
    harmless = _harmless_latex(one_line(latex))
    return harmless + "{}" if not harmless or harmless.endswith(" ") else harmless


def _harmless_latex(latex: str) -> str:
    def disarm(command: re.Match[str]) -> str:
        if command[1] in _ACTIVE_COMMANDS or not command[1]:  # A last backslash would escape `$`.
            return rf"\backslash {command[1]}"
        return command[0]

    return _NEEDS_A_SPACE.sub(r"\g<0> ", _COMMAND.sub(disarm, latex)).replace("`", "‘")
