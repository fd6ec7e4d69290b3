import io

import pytest

from inferry.core.limits import Limits
from inferry.system import jsonl


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("block", [1, 7, 2**16])
def test_any_ordinary_file_reads_as_the_clean_one(monkeypatch, encoding, end, block):
    monkeypatch.setattr(jsonl, "BLOCK", block)
    data = end.join(['"é\u2028🙂"', " ", "[NaN]", "2"]).encode(encoding)
    lines = jsonl.read_lines(io.BytesIO(data), Limits())
    assert [(line.number, line.value) for line in lines] == [(1, "é\u2028🙂"), (3, [None]), (4, 2)]


def test_a_bad_line_costs_no_other():
    data = b'"caf\xe9"\n1\n"' + b"x" * 99 + b'"\n"\\ud800"\n{\n2'
    lines = list(jsonl.read_lines(io.BytesIO(data), Limits(body_bytes=50)))
    assert [line.value for line in lines] == [None, 1, None, None, None, 2]
    errors = [str(line.error) for line in lines if line.error]
    for error, words in zip(
        errors, ["1 is not UTF-8", "3 is too long", "4 has half", "5 is not JSON"], strict=True
    ):
        assert words in error
