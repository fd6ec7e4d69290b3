"""From a model's markup to blocks, and from blocks to Markdown."""

import math

import pytest
from markdown_it import MarkdownIt

from inferry import InvalidRequestError
from inferry.batch import TokenScore
from inferry.documents import doctags, markdown, tables
from inferry.documents.confidence import Confidence
from inferry.documents.ranges import PageRanges
from inferry.ocr import Block, Merge, Page, Table
from tests.support.replies import finished_reply

AT = "<loc_1><loc_2><loc_30><loc_40>"
MERGED = Table(
    [["A", "", "B"], ["x", "1", "2|3"], ["", "", "4"]], 1, [Merge(0, 0, 1, 2), Merge(1, 0, 2, 1)]
)


def blocks_of(*tokens):
    pairs = [each if isinstance(each, tuple) else (each, 1) for each in tokens]
    text = "".join(token for token, _ in pairs)
    scores = [TokenScore(token.encode(), math.log(probability)) for token, probability in pairs]
    return doctags.read_blocks(text, Confidence(finished_reply(text, scores)))


def html_of(*blocks):
    return MarkdownIt("js-default", {"html": True}).render(
        markdown.render([Page(number=1, blocks=list(blocks))])
    )


def test_doctags():
    blocks = blocks_of(
        f"<doctag><section_header_level_2>{AT}Head</section_header_level_2>\n"
        f"<ordered_list><list_item>{AT}One</list_item><unordered_list>"
        f"<list_item>{AT}· Sub</list_item>"
        f"</unordered_list><list_item>{AT}Two</list_item></ordered_list>"
        f"<otsl>{AT}<ched>A<lcel><ched>B<nl><rhed>x<fcel>1<fcel>2|3<nl><ucel><ecel><fcel>4<nl>"
        f"<caption><loc_5><loc_6><loc_7><loc_8>Table 1</caption></otsl>"
        f"<picture>{AT}<logo></picture>"
        f"<code>{AT}<_Python_>if a<b:\n  ``` </code>stray<text>{AT}Use <b> or <tex"
    )
    assert blocks[4].table == MERGED
    assert [block.box for block in blocks[4:6]] == [(1, 2, 30, 40), (5, 6, 7, 8)]
    assert markdown.render([Page(number=1, blocks=blocks)]) == (
        "### Head\n\n1. One\n    - Sub\n2. Two\n\n"
        '<table>\n<tr><th colspan="2">A</th><th>B</th></tr>\n'
        '<tr><td rowspan="2">x</td><td>1</td><td>2|3</td></tr>\n'
        "<tr><td></td><td>4</td></tr>\n</table>\n\nTable 1\n\n"
        "<!-- picture -->\n\n````python\nif a<b:\n  ``` \n````\n\nstray\n\nUse \\<b> or \\<tex\n"
    )


def test_a_blocks_confidence_is_that_of_its_own_text():
    blocks = blocks_of(
        "<text>", (AT, 0.1), ("東", 0.5), ("京", 0.7), "</text><text>", ("b", 0.9), "</text>"
    )
    assert [block.confidence for block in blocks] == [0.6, 0.9]


def test_tables_in_html_and_markdown():
    html = """<table><tr><th colspan=2>A<th>B</th></tr><tr><td rowspan="2">x</td><td>1<td>2&#124;3
        <tr><td></td><td>4</td></table>"""
    assert tables.read_table(html) == MERGED
    assert tables.read_table("```\nA | | B\n:-|-|-:\n|x|1|2\\|3|\n|||4|\n```") == Table(
        MERGED.rows, 1
    )
    assert tables.read_table("No table | here") is None


@pytest.mark.parametrize("label", ["text", "list_item", "section_header", "table"])
@pytest.mark.parametrize(
    "text",
    [
        "<script>x</script> &amp; ![a](b) [c]: d",
        "# 1. *a* _b_ `c` ~~d~~ a\\*b C:\\e_f",
        "> q | r \\",
        "---",
    ],
)
def test_what_was_read_stays_text(label, text):
    block = Block(label=label, text=text, table=Table([[text]]) if label == "table" else None)
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert f">{escaped}<" in html_of(block)


def test_a_list_keeps_its_printed_numbers():
    blocks = blocks_of("<ordered_list><list_item>7. Tenant</list_item><list_item>8) Landlord")
    assert markdown.render([Page(number=1, blocks=blocks)]) == "7. Tenant\n8) Landlord\n"


def test_page_ranges():
    assert PageRanges("7-, 2 – 3,-1,3").within(8, "a") == [1, 2, 3, 7, 8]
    assert PageRanges([9, 2]).within(8, "a") == [2]
    for wrong in ("", "0", "3-2", "1 2", "a", "-", [], [0], "9"):
        with pytest.raises(InvalidRequestError, match="pages"):
            PageRanges(wrong).within(8, "a")
