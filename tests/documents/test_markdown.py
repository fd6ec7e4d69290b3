"""From blocks to Markdown that is ready to use, as a real parser reads it."""

import random
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin

from inferry.documents import maths
from inferry.ocr import Block, Document, Merge, Page, Table

PLAIN = MarkdownIt("js-default", {"html": True})
WITH_MATHS = MarkdownIt("js-default", {"html": True}).use(dollarmath_plugin)
LINE = "The keeper walked along the towpath to the"
BODY = (70, 200, 540, 600)
TOP, BOTTOM = (70, 30, 540, 42), (280, 750, 330, 762)
LEFT_END, RIGHT_START = (70, 600, 290, 690), (320, 110, 540, 200)


def text(words, box=BODY, label="text", **fields):
    return Block(label=label, text=words, box=box, **fields)


def markdown_of(*pages, numbers=None, **options):
    numbers = numbers or range(1, len(pages) + 1)
    made = [
        Page(number=number, width=612, height=792, blocks=blocks)
        for number, blocks in zip(numbers, pages, strict=True)
    ]
    document = Document(source=None, sha256="", page_count=len(made), pages=made)
    before = repr(document)
    result = document.to_markdown(**options)
    assert repr(document) == before  # The JSON keeps every block as it was read.
    return result


def paragraphs_of(*pages, **options):
    return markdown_of(*pages, **options).strip().split("\n\n")


def marked(words, **fields):
    block = text(words, **fields)
    maths.mark(block)
    return block


class Seen(HTMLParser):
    """The tags, attributes and text of what a parser made."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_comment(self, data):
        self.tags.add(f"comment {data.strip()}")

    handle_decl = handle_pi = unknown_decl = handle_comment

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("written", "formulas"),
    [
        ("From v$_{0}$ to h$_{n}$$_{+}$$_{1}$ for $12 and $3.", ["v_{0}", "h_{n+1}"]),
        ("So $a_1 * b_2$ and \\(x < \\frac{1}{2}\\) hold", ["a_1 * b_2", "x < \\frac{1}{2}"]),
        ("It costs $5, and $x$ is $ \\alpha $", ["x", "\\alpha"]),
        ("x$_{i}$$^{2}$ and 10$^{-3}$, H$_{2}$O", ["x_{i}^{2}", "10^{-3}", "H_{2}"]),
        ("e$^{2}$h$_{n}$ and $\\pi$$r$", ["e^{2}h_{n}", "\\pi r"]),
        ("$5-$10, $1,000/$2,000, US$4 or 7$ and 9$, $HOME/$USER", []),
        ("Pay $20 into my_account or $30 later", []),
    ],
)
def test_maths_stays_latex_and_prices_stay_prices(written, formulas):
    (_, inline, _) = WITH_MATHS.parse(markdown_of([marked(written)]))
    assert [each.content for each in inline.children if each.type == "math_inline"] == formulas
    if not formulas:
        assert "".join(each.content for each in inline.children) == written


def test_dollars_are_text_unless_the_block_lists_them():
    assert markdown_of([text("$a$ or $b$", maths=["b"])]) == "\\$a\\$ or $b$\n"
    table = Table([["$|x|$", "$4 | $5"]])
    assert markdown_of([marked("", label="table", table=table)]).startswith(
        "| $\\vert{}x\\vert{}$ | \\$4 \\| \\$5 |"
    )


def test_latex_makes_no_link():
    formula = text("\\[ \\href{javascript:a}{b} \\\\url \\]", label="formula")
    assert markdown_of([formula]) == "$$\\backslash href{javascript:a}{b} \\\\url$$\n"


def test_merged_cells_survive():
    rows = [["", "Spring", ""], ["Upper", "1", "<b>"], ["", "$3", "4"]]
    table = Table(rows, 1, [Merge(0, 1, 1, 2), Merge(1, 0, 2, 1), Merge(2, 1, 1, 2)])
    assert markdown_of([text("", label="table", table=table)]) == (
        '<table>\n<tr><th></th><th colspan="2">Spring</th></tr>\n'
        '<tr><td rowspan="2">Upper</td><td>1</td><td>&lt;b&gt;</td></tr>\n'
        "<tr><td>&#36;3</td><td>4</td></tr>\n</table>\n"  # That merge would have hidden the 4.
    )


def test_a_list_nests_whatever_its_levels_and_numbers():
    items = [("a", 3, 100), ("b", 5, 7), ("c", 1, None)]
    blocks = [text(word, label="list_item", level=level, number=n) for word, level, n in items]
    html = PLAIN.render(markdown_of(blocks)).replace("\n", "")
    assert html == (
        '<ol start="100"><li><p>a</p><ol start="7"><li>b</li></ol></li></ol><ul><li>c</li></ul>'
    )


def test_a_leader_is_shortened_and_an_ellipsis_is_not():
    blocks = [text("1.2 Weirs . . . . . . . . 14"), text("Mills.........9"), text("Wait . . . go")]
    assert paragraphs_of(blocks) == ["1.2 Weirs … 14", "Mills … 9", "Wait . . . go"]


def test_a_picture_is_followed_by_its_words():
    poster = text("HILL WALK", label="picture", image="a (1).pictures/page-1-1.png")
    assert paragraphs_of([poster, text("", label="chart")]) == [
        "![picture](a%20%281%29.pictures/page-1-1.png)",
        "HILL WALK",
        "<!-- chart -->",
    ]


@pytest.mark.parametrize("label", ["page_header", "text"])
@pytest.mark.parametrize("boxes", [True, False])
@pytest.mark.parametrize(
    "footers",
    [
        ["- 212 -", "- 213 -", "- 214 -"],
        ["Page 1 of 3", "Page 2 of 3", "Page 3 of 3"],
        ["iii", "iv", "v"],
        ["Harbour Trust · 7", "8 · Harbour Trust", "Harbour Trust · 9"],
    ],
)
def test_running_text_leaves_the_markdown(label, boxes, footers):
    headers = ["Annual Report 2024", "Annual Repori 2024", "ANNUAL REPORT 2024"]
    pages = [
        [text(header, TOP, label), text(f"Body {n}."), text(footer, BOTTOM)]
        for n, (header, footer) in enumerate(zip(headers, footers, strict=True))
    ]
    for page in pages if not boxes else []:
        for block in page:
            block.box = (0, 0, 612, 792)
    assert paragraphs_of(*pages) == ["Body 0.", "Body 1.", "Body 2."]
    assert len(paragraphs_of(*pages, keep_headers=True)) == 9


@pytest.mark.parametrize(
    ("label", "box", "first", "second"),
    [
        ("section_header", TOP, "Lesson and exercise 1", "Lesson and exercise 2"),
        ("text", TOP, "Invoice No 1001", "Invoice No 1002"),
        ("text", TOP, "Notes to Appendix A", "Notes to Appendix B"),
        ("text", BOTTOM, "Carried forward 120.50", "Carried forward 310.75"),
        ("text", BOTTOM, "40", "40"),
        ("text", BODY, "Sign here.", "Sign here."),
        ("page_header", BODY, "Mislabelled.", "Also mislabelled."),
        ("page_footer", BOTTOM, "A long footnote. " * 15, "Another note. " * 20),
    ],
)
def test_what_only_looks_like_running_text_stays(label, box, first, second):
    pages = [
        [text(words, box, label), text(f"Body {n}.")] for n, words in enumerate([first, second])
    ]
    assert len(paragraphs_of(*pages)) == 4


def test_a_title_that_becomes_the_header_stands_once():
    pages = [[text("Moorings", TOP, "title"), text(f"Body {n}.")] for n in range(3)]
    assert paragraphs_of(*pages) == ["# Moorings", "Body 0.", "Body 1.", "Body 2."]


@pytest.mark.parametrize(
    ("end", "start", "joined"),
    [
        ("inter-", "national lock.", "international lock."),
        ("inter\u00ad", "national lock.", "international lock."),
        ("well-", "known, well-known lock.", "well-known, well-known lock."),
        ("pre-", "and post-war locks.", "pre- and post-war locks."),
        ("x-", "ray room.", "x-ray room."),
        ("old", "lock.", "old lock."),
        ("lock.", "then", None),
        ("lock", "Chapter two", None),
        ("locks", "a) the first", None),
    ],
)
def test_words_join_across_lines_columns_and_pages(end, start, joined):
    first = f"{LINE} {end}"
    expected = [f"{LINE} {joined}"] if joined else [first, start]
    assert paragraphs_of([text(first)], [text(start)]) == expected
    assert paragraphs_of([text(first, LEFT_END), text(start, RIGHT_START)]) == expected
    assert markdown_of([text(f"{first}\n{start}")]).splitlines() == expected


def test_a_paragraph_goes_on_past_notes_and_headers_but_not_past_a_missing_page():
    start = f"{LINE} lock, and {LINE} weir, and {LINE} bridge at"
    first = [text(start), text("1 A note.", label="footnote"), text("7", BOTTOM, "page_footer")]
    second = [text("Walks", TOP, "page_header"), text("Marlow, $x$ miles on.", maths=["x"])]
    assert paragraphs_of(first, second) == [f"{start} Marlow, $x$ miles on.", "1 A note."]
    assert len(paragraphs_of(first, second, numbers=[1, 3])) == 3
    assert len(paragraphs_of([text(LINE), text("lock.", (70, 620, 540, 640))])) == 2
    assert paragraphs_of([text("川" * 20)], [text("の水。")]) == ["川" * 20 + "の水。"]
    assert paragraphs_of([text("An inter- national, international")]) == [
        "An international, international"
    ]


PIECES = [
    *"<>[]()!*_`~#|\\$&;:-+=@.\"'/{}^", " ", " ", "\n", "\n\n", "\t", "\r", "\0", "\x1b", "\u2028",
    "a", "B", "1", "é", "    ", "```", "~~~", "$$", "$x$", "<script>", "</td>", "<img src=x>",
    "-->", "<?", "[a]", "(b)", "[a]: b", "![a](b)", "<http://a.b>", "<1", "@a.b>", "&lt;", "&#60;",
    "<!--", "1. ", "- ", "---", "===", ":-|-", "[x] ", "\\(", "\\)", "__",
]  # fmt: skip
OWN_TAGS = {
    "text": {"p"},
    "comment": {"blockquote", "p"},
    "section_header": {"h2"},
    "list_item": {"ul", "ol", "li", "p"},
    "checkbox_selected": {"ul", "li"},
    "code": {"pre", "code"},
    "formula": {"p"},
    "picture": {"comment picture", "p"},
    "table": {"table", "thead", "tbody", "tr", "th", "td"},
}


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randint(1, 9)))


def random_block(rng, with_maths):
    block = text(random_text(rng), label=rng.choice(list(OWN_TAGS)), language=random_text(rng))
    if with_maths:
        block.maths = [maths.formula(random_text(rng)) or "x" for _ in range(2)]
        block.text += (
            f"${block.maths[0]}${random_text(rng)[:2]}${block.maths[1]}${random_text(rng)}"
        )
    if block.label == "table":
        merges = rng.choice([[], [Merge(0, 0, 1, 2)]])
        block.table = Table([[block.text, ""], [random_text(rng), "z"]], 1, merges)
    return block


def letters(words):
    return [letter for letter in words if not letter.isspace() and letter not in "\0\x1b"]


def test_whatever_was_read_stays_the_same_text():
    rng = random.Random(1)
    for _ in range(1500):
        block = random_block(rng, with_maths=False)
        if block.label in ("formula", "list_item", "checkbox_selected") or "-\n" in block.text:
            block.label, block.text = "text", block.text.replace("-\n", "-")
        read = "".join(map("".join, block.table.rows)) if block.table else block.text
        source = markdown_of([block])
        seen = Seen(WITH_MATHS.render(source))
        assert seen.tags <= OWN_TAGS[block.label], source
        assert letters(seen.text) == letters(read), source


def test_no_mix_of_blocks_and_maths_makes_a_link_or_html():
    rng = random.Random(2)
    for _ in range(400):
        blocks = [random_block(rng, rng.random() < 0.7) for _ in range(3)]
        source = markdown_of(blocks[:2], blocks[2:])
        # A viewer that knows no maths may take a formula's stars for emphasis.
        allowed = {"em", "strong", "s"}.union(*(OWN_TAGS[block.label] for block in blocks))
        for parser, own in ((PLAIN, set()), (WITH_MATHS, {"span", "div"})):
            seen = Seen(parser.render(source))
            assert seen.tags <= allowed | own, source
            assert seen.attributes <= {"class", "colspan", "start"}, source
