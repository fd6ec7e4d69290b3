"""The rows that `inferry pipe` reads, in any of its formats, each with its task's input."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.core.results import TensorInfo
from inferry.system.files import encoding_of
from inferry.system.jsonl import BLOCK, Line, read_lines
from inferry.system.tables import Table, column_key, read_text_lines

FORMATS = ("jsonl", "csv", "text")
FORMATS_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".txt": "text"}
TABULAR_TASKS = ("tabular-classification", "tabular-regression")
# The columns that are looked for where none is named, in the order of preference.
USUAL_COLUMNS = {
    "text-classification": [["text", "text_pair"], ["input"], ["text"]],
    "question-answering": [["question", "context"]],
    "text-ranking": [["query", "document"]],
    "image-classification": [["input"], ["image"]],
    "object-detection": [["input"], ["image"]],
}
ONE_TEXT = [["input"], ["text"]]
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_MISSING = ("", "na", "n/a", "nan", "null")


class PipeRow(NamedTuple):
    """One row of the input."""

    line: int
    position: int  # About how many bytes have been read.
    fields: dict[str, Any]  # What the output repeats.
    input: object  # Or an error, which the pipeline passes on as its result.


def choose_format(given: str | None, source: Path | None, task: str, columns: list[str]) -> str:
    chosen = checks.one_of("format", given, FORMATS) if given else _format_of(source, columns)
    if columns and chosen != "csv":
        raise InvalidRequestError(f"--column is for CSV, and not for {chosen}", param="column")
    widths = sorted({len(names) for names in USUAL_COLUMNS.get(task, ONE_TEXT)})
    if chosen == "text" and (task in TABULAR_TASKS or 1 not in widths):
        raise InvalidRequestError(
            f"{task} takes more than one text a row; give it CSV or JSON Lines", param="format"
        )
    if columns and task not in TABULAR_TASKS and len(columns) not in widths:
        checks.refuse("column", f"{' or '.join(map(str, widths))} for {task}", len(columns))
    return chosen


def _format_of(source: Path | None, columns: list[str]) -> str:
    """By the file's suffix, unless it begins as JSON Lines do."""
    if columns:
        return "csv"
    if source is None or source.suffix.lower() not in FORMATS_BY_SUFFIX or not source.is_file():
        return "jsonl"
    with source.open("rb") as file:
        start = file.read(BLOCK)
    if re.match(r'\s*\{\s*"', start.decode(encoding_of(start), "replace")):
        return "jsonl"
    return FORMATS_BY_SUFFIX[source.suffix.lower()]


def jsonl_rows(stream: BinaryIO, limits: Limits) -> Iterator[PipeRow]:
    for line in read_lines(stream, limits):
        fields = line.value if isinstance(line.value, dict) else {}
        if line.error and line.number == 1 and not line.text.startswith(("{", "[")):
            given: object = InvalidRequestError(
                f"{line.error}; for other input, add --format csv or --format text"
            )
        elif line.error:
            given = line.error
        elif "input" in fields:
            given = fields["input"]
        else:
            given = InvalidRequestError(f'line {line.number} is no object with an "input"')
        yield PipeRow(line.number, line.position, fields, given)


def text_rows(stream: BinaryIO, limits: Limits) -> Iterator[PipeRow]:
    for line in read_text_lines(stream, limits):
        fields = {} if line.error else {"input": line.value}
        yield PipeRow(line.number, line.position, fields, line.error or line.value)


def csv_rows(
    stream: BinaryIO, limits: Limits, task: str, columns: list[str], tensors: list[TensorInfo]
) -> Iterator[PipeRow]:
    """`tensors` are the model's inputs, which say what a tabular task's cells are."""
    if task in TABULAR_TASKS:
        return _tabular_rows(stream, limits, columns, tensors)
    choices = [columns] if columns else USUAL_COLUMNS.get(task, ONE_TEXT)
    table, names = _open_table(stream, limits, choices)

    def input_of(line: Line) -> object:
        cells = [line.value[name] for name in names]
        if not cells[0]:
            raise InvalidRequestError(f"line {line.number} has nothing in the column {names[0]}")
        if task == "question-answering":
            return {"question": cells[0], "context": cells[1]}
        if task == "text-ranking":
            return {"query": cells[0], "documents": [cells[1]]}
        return cells if len(cells) == 2 and cells[1] else cells[0]

    return _rows_of(table, input_of)


def _open_table(
    stream: BinaryIO, limits: Limits, choices: list[list[str]]
) -> tuple[Table, list[str]]:
    """The table, and the first of these sets of columns that it has, as it spells them."""

    def found_in(header: list[str]) -> list[str]:
        spellings = {column_key(name): name for name in header if name}
        for names in choices:
            keys = [column_key(name) for name in names]
            if all(key in spellings for key in keys):
                return [spellings[key] for key in keys]
        return []

    wanted = " or ".join(",".join(names) for names in choices)
    advice = f"with {wanted}; name your own columns with --column"
    table = Table(stream, limits, lambda header: bool(found_in(header)), advice)
    return table, found_in(table.columns)


def _tabular_rows(
    stream: BinaryIO, limits: Limits, columns: list[str], tensors: list[TensorInfo]
) -> Iterator[PipeRow]:
    """Without `columns`, a model with an input for each column names them. Any other takes all."""
    widths = [each.shape[1] if len(each.shape) == 2 else 1 for each in tensors]
    if not columns and len(tensors) > 1 and set(widths) == {1}:
        columns = [each.name for each in tensors]
    if columns:
        table, names = _open_table(stream, limits, [columns])
    else:
        width = sum(each for each in widths if isinstance(each, int))

        def is_header(header: list[str]) -> bool:
            named = [name for name in header if name]
            has_names = not all(map(_NUMBER.fullmatch, named))
            return has_names and width in (0, len(named))

        advice = f"that names the model's {width or 'own'} columns; choose some with --column"
        table = Table(stream, limits, is_header, advice)
        names = [name for name in table.columns if name]
    types: list[str] = []
    for tensor, each in zip(tensors, widths, strict=True):
        types += [tensor.type] * (each if isinstance(each, int) else len(names))
    if len(types) != len(names):
        checks.refuse("column", f"{len(types)} for this model", len(names))

    def input_of(line: Line) -> object:
        return [_cell(line, name, kind) for name, kind in zip(names, types, strict=True)]

    return _rows_of(table, input_of)


def _cell(line: Line, name: str, tensor_type: str) -> object:
    text: str = line.value[name]
    if tensor_type == "string":
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower() in _MISSING:
        return None
    if not _NUMBER.fullmatch(text):  # 1,234 could be either of two numbers.
        raise InvalidRequestError(
            f"line {line.number} has {text[:100]!r} in the column {name}; "
            "write a number as 1234.5, with no unit and no other separator"
        )
    return int(text) if re.fullmatch("[+-]?[0-9]{1,19}", text) else float(text)


def _rows_of(table: Table, input_of: Callable[[Line], object]) -> Iterator[PipeRow]:
    for line in table.rows():
        try:
            given = line.error or input_of(line)
        except InvalidRequestError as error:
            given = error
        yield PipeRow(line.number, line.position, line.value or {}, given)
