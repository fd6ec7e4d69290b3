"""DocTags as a model really writes them, which is not always as they are specified."""

import pytest

from inferry.documents import maths
from inferry.ocr import Merge, Table
from tests.documents.test_parsers import AT, blocks_of

CELLS = "<ched>A<ched>B<nl><fcel>1<fcel>2<nl>"
TABLE = Table([["A", "B"], ["1", "2"]], 1)


@pytest.mark.parametrize(
    "reply",
    [
        CELLS,
        f"<text>{AT}{CELLS}</text>",
        f"<form>{AT}{CELLS}</form>",
        f"<picture>{AT}<bar_chart>{CELLS}</picture>",
        f"<chart>{AT}<bar_chart>{CELLS}</chart>",
        f"<otsl>{AT}<ched>A<ched><text>{AT}B</text><nl><fcel>1<fcel>2<nl></otsl>",
        f"<otsl>{AT}<ched>A<ched>B<nl>1<lcel>2</ots",
    ],
)
def test_cells_make_a_table_wherever_they_stand(reply):
    (block,) = blocks_of(reply)
    assert (block.table, block.text) == (TABLE, "A\tB\n1\t2")


def test_a_table_that_is_never_closed_ends_with_its_last_row():
    table, text = blocks_of(f"<otsl>{AT}{CELLS}<text>{AT}After</text>")
    assert (table.table, text.text) == (TABLE, "After")


def test_a_merge_hides_no_cell():
    (whole,) = blocks_of("<otsl><fcel>a<lcel><fcel>b<nl><ucel><xcel><ucel><nl>")
    assert whole.table.merges == [Merge(0, 0, 2, 2), Merge(0, 2, 2, 1)]
    (bent,) = blocks_of("<otsl><fcel>a<lcel><nl><ucel><fcel>b<nl>")
    assert bent.table == Table([["a", ""], ["", "b"]], 0, [Merge(0, 0, 1, 2)])


@pytest.mark.parametrize(
    "tag",
    [
        "<|unk|>",
        "<|end_of_role|>",
        "<global-img>",
        "<row_1_col_2>",
        "<loc_12345>",
        "<loc_4",
        "</te",
    ],
)
def test_no_tag_of_the_model_leaks(tag):
    assert [block.text for block in blocks_of(f"<text>{AT}If a<b and c>d{tag}")] == [
        "If a<b and c>d"
    ]


def test_fields_and_line_breaks_become_spaces_and_lines():
    (block,) = blocks_of(f"<text>{AT}<key_0>Plot:</key_0><value_1>26C<link_0><nl>Paid</text>")
    assert [line.split() for line in block.text.splitlines()] == [["Plot:", "26C"], ["Paid"]]


@pytest.mark.parametrize(
    ("reply", "text", "formulas"),
    [
        (
            "<text>So v $^{2}$ is h$_{n}$$_{+}$$_{1}$ for $12, or for $3.</text>",
            "So $v^{2}$ is $h_{n+1}$ for $12, or for $3.",
            ["v^{2}", "h_{n+1}"],
        ),
        (
            f"<inline>{AT}<text>Let</text><formula>a + b</formula><text>cost $5</text></inline>",
            "Let $a + b$ cost $5",
            ["a + b"],
        ),
    ],
)
def test_inline_maths_is_latex_and_prices_are_not(reply, text, formulas):
    (block,) = blocks_of(reply)
    maths.mark(block)
    assert (block.text, block.maths) == (text, formulas)
