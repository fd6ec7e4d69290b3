"""The formats that `inferry pipe` reads."""

import io

import pytest

from inferry import InvalidRequestError, Limits
from inferry.cli import pipe_rows
from inferry.core.results import TensorInfo

CSV = 'id,text\n1,"Zoë said ""no"", twice"\n2,"two\nlines; 東京"\n'
TEXTS = ['Zoë said "no", twice', "two\nlines; 東京"]
FLOATS = [TensorInfo("X", "float32", ["batch", 2])]


def read(data, task="feature-extraction", columns=(), tensors=()):
    data = data.encode() if isinstance(data, str) else data
    return list(pipe_rows.csv_rows(io.BytesIO(data), Limits(), task, list(columns), tensors))


def inputs(*arguments, **options):
    return [row.input for row in read(*arguments, **options)]


@pytest.mark.parametrize(
    "saved",
    [
        CSV,
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",text", "\tText ").replace(',"', '\t"').encode("utf-16"),
        "sep=;\n" + CSV.replace(",text", ";text").replace(',"', ';"'),
        "A title, with a comma\n\n" + CSV + ",\n\nid,text\n\x1a",
        CSV.replace(',"', ', "').rstrip(),
    ],
    ids=range(6),
)
def test_a_csv_is_read_however_it_was_saved(saved):
    assert inputs(saved) == TEXTS
    assert [row.fields["id"] for row in read(saved)] == ["1", "2"]


def test_a_lone_column_may_hold_its_own_name():
    assert inputs("text\nword\ntext") == ["word", "text"]


def test_a_bad_row_costs_no_other():
    rows = read(b'id,text\n1,a,b\n2,caf\xe9\n3,\n4,"a"b\n5,fine\n6,"open\n7,lost\n')
    causes = ["3 cells", "not UTF-8", "nothing in", "not CSV", "fine", "from line 7 to 9"]
    assert [row.line for row in rows] == [2, 3, 4, 5, 6, 7]
    for row, cause in zip(rows, causes, strict=True):
        assert cause in str(row.input)


@pytest.mark.parametrize(
    ("data", "task", "columns", "expected"),
    [
        ("review\nGood", "ner", ["Review"], "Good"),
        ("text_pair,text\nb,a", "text-classification", [], ["a", "b"]),
        ("c,q\nb,a", "question-answering", ["q", "c"], {"question": "a", "context": "b"}),
        ("query,document\na,b", "text-ranking", [], {"query": "a", "documents": ["b"]}),
    ],
)
def test_columns_become_the_tasks_input(data, task, columns, expected):
    assert inputs(data, task, columns) == [expected]


def test_a_tables_cells_get_the_models_types():
    task = "tabular-regression"
    first, second, third = inputs("Title\na;b\n1;-2.5e1\n;NA\n1,5;2", task, tensors=FLOATS)
    assert (first, second) == ([1, -25.0], [None, None])
    assert "'1,5' in the column a" in str(third)
    named = [TensorInfo("zip", "string", ["batch", 1]), TensorInfo("age", "int64", ["batch", 1])]
    assert inputs("age,id,zip\n7,1,01234", task, tensors=named) == [["01234", 7]]
    with pytest.raises(InvalidRequestError, match="names the model's 2 columns"):
        read("1,2\n3,4", task, tensors=FLOATS)


@pytest.mark.parametrize(
    ("data", "cause"), [("review\nGood", "--column"), ("text,Text\na,b", "two columns")]
)
def test_a_doubtful_header_is_refused(data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read(data)


def test_lines_of_text():
    data = 'One, "two"\r\n\r\n 東\u2028京 \r\n'.encode("utf-16")
    rows = pipe_rows.text_rows(io.BytesIO(data), Limits())
    assert [(row.line, row.input) for row in rows] == [(1, 'One, "two"'), (3, "東\u2028京")]


@pytest.mark.parametrize(
    ("name", "text", "chosen"),
    [("a.CSV", CSV, "csv"), ("a.txt", "{A}", "text"), ("a.txt", '{"input": "a"}', "jsonl")],
)
def test_json_lines_stay_so_under_any_suffix(tmp_path, name, text, chosen):
    (tmp_path / name).write_text(text, "utf-16")
    assert pipe_rows.choose_format(None, tmp_path / name, "feature-extraction", []) == chosen
