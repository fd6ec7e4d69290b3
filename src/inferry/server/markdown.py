"""A model's Markdown as a tree of elements, which the playground builds its page from.

It is a tree and not HTML because the page's policy forbids parsing any string as HTML. Raw HTML and
images stay text, and a link leads only to the web or to mail.
"""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

import msgspec
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# Past any of these the text is shown as it is. They bound a parse's time and memory, which length
# alone does not: a table of 1,500 characters can ask for 65,000 empty cells.
MOST_CHARACTERS = 2**17
MOST_STEPS = 2**15  # Prose with some markup takes about one step for every twenty characters.
DEEPEST = 16
WORKING_BYTES = 2**25  # A step makes a few of the parser's tokens at most.

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_COMMENT = re.compile(r"<!-- (.*) -->")
# The page has its own h1.
_RENAMED_TAGS = {"h1": "h2", "h2": "h3", "h3": "h4", "h4": "h5", "h5": "h6", "s": "del"}
_SPANS = ("rowspan", "colspan")
_ALIGNMENTS = {"text-align:center": "center", "text-align:right": "right"}


class Element(msgspec.Struct):
    tag: str
    children: "list[Element | str]" = []
    attributes: dict[str, str] = {}


class _TooComplexError(Exception):
    pass


def _count_step(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing. The parser tries it first at each line and piece of markup."""
    state.env["steps"] += 1
    if state.env["steps"] + len(state.tokens) > MOST_STEPS or state.level > DEEPEST:
        raise _TooComplexError
    return False


class _Parser(MarkdownIt):
    """CommonMark with GitHub's tables and strikethrough."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False})
        self.enable(["table", "strikethrough"])
        self.disable("reference")  # One long address could be repeated by thousands of short links.
        # `alt` adds it to the rules that are tried within these blocks, and within a table.
        within = ["paragraph", "blockquote", "list"]
        self.block.ruler.before("table", "count_step", _count_step, {"alt": within})
        self.inline.ruler.before("text", "count_step", _count_step)

    def validateLink(self, url: str) -> bool:
        return _SAFE_LINK.match(url) is not None


_PARSER = _Parser()


def render(text: str, *, notes: bool = False) -> list[Element | str]:
    """With `notes`, it knows the two kinds of HTML that OCR writes.

    A paragraph that is one comment is a note, and one that is a table has merged cells.
    """
    if len(text) <= MOST_CHARACTERS:
        try:
            return _build_tree(_PARSER.parse(text, {"steps": 0}), notes)
        except _TooComplexError:
            pass
    return [Element("p", [text])]


def _build_tree(tokens: list[Token], notes: bool) -> list[Element | str]:
    open_elements = [Element("div")]
    for token in _flatten(tokens, notes):
        parent = open_elements[-1]
        if token.nesting == 1:
            element = Element(_RENAMED_TAGS.get(token.tag, token.tag), [], _attributes(token))
            if element.tag == "table":
                parent.children.append(Element("div", [element], {"class": "scroll"}))
            else:
                parent.children.append(element)
            open_elements.append(element)
        elif token.nesting == -1:
            open_elements.pop()
        elif token.type == "note":
            parent.children.append(token.content)
            parent.attributes["class"] = "note"
        elif token.type == "merged_table":
            parent.tag, parent.attributes = "div", {"class": "scroll"}
            parent.children.append(token.meta["table"])
        else:
            parent.children.append(_leaf(token))
        if len(open_elements) > 2 * DEEPEST:  # Emphasis nests with no step for each level.
            raise _TooComplexError
    return open_elements[0].children


def _flatten(tokens: list[Token], notes: bool) -> Iterator[Token]:
    """Puts the tokens of each run of inline text in that run's place."""
    for token in tokens:
        if token.type != "inline":
            yield token
        elif notes and (comment := _COMMENT.fullmatch(token.content)):
            yield Token("note", "", 0, content=comment[1])
        elif notes and (table := _merged_table(token.content)):
            yield Token("merged_table", "", 0, meta={"table": table})
        else:
            yield from token.children or []


def _merged_table(text: str) -> Element | None:
    """Of an HTML table, it keeps only the rows, the cells, their spans and their text."""
    if not text.startswith("<table>"):  # So it has no document type, which could define entities.
        return None
    try:
        table = ElementTree.fromstring(text)
    except ElementTree.ParseError:
        return None

    def cell(source: ElementTree.Element) -> Element:
        spans = {name: source.attrib[name] for name in _SPANS if name in source.attrib}
        return Element("th" if source.tag == "th" else "td", [source.text or ""], spans)

    return Element("table", [Element("tr", list(map(cell, row))) for row in table])


def _attributes(token: Token) -> dict[str, str]:
    address = str(token.attrs.get("href"))
    if _SAFE_LINK.match(address):  # The parser lets an empty address through, as in `[a]()`.
        return {"href": address, "title": address, "target": "_blank", "rel": "noreferrer"}
    if "start" in token.attrs:
        return {"start": str(token.attrs["start"])}
    if alignment := _ALIGNMENTS.get(str(token.attrs.get("style"))):
        return {"class": alignment}
    return {}


def _leaf(token: Token) -> Element | str:
    match token.type:
        case "fence" | "code_block":
            return Element("pre", [Element("code", [token.content.removesuffix("\n")])])
        case "code_inline":
            return Element("code", [token.content])
        case "hr":
            return Element("hr")
        case "softbreak" | "hardbreak":
            return "\n"
        case "image":
            return f"![{token.content}]({token.attrs['src']})"
    return token.content
