"""`inferry pipe`: an encoder task over JSON Lines, CSV or lines of text."""

import contextlib
import json
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

from typer import Argument, Exit, Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core import checks
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.system.files import printable

if TYPE_CHECKING:
    from inferry.cli.pipe_rows import PipeRow

FLUSH_ROWS = 32


@with_model_flags
def pipe(
    task: Annotated[str, Argument(metavar="TASK", help="Such as feature-extraction.")],
    model: options.Model,
    source: Annotated[
        Path | None, Option("--input", "-i", metavar="FILE", help="The rows (standard input).")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="The results (standard output).")
    ] = None,
    parameter: Annotated[
        list[str] | None,
        Option(
            "--parameter",
            "-p",
            metavar="NAME=VALUE",
            help="One of the task's, as JSON or text; repeatable.",
        ),
    ] = None,
    input_format: Annotated[
        str | None,
        Option("--format", metavar="FORMAT", help="jsonl, csv or text (by the suffix, or jsonl)."),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A CSV column that holds the input; repeatable."),
    ] = None,
    limit: options.Limit = None,
    *,
    model_options: GivenOptions,
    memory: options.Memory = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the statistics as JSON, to standard error.")
    ] = False,
) -> None:
    """Run an encoder task over JSON Lines, CSV or lines of text.

    A JSON row is {"input": ...}. Each row comes out as JSON, with an "output" or an "error".
    """
    import msgspec

    from inferry.cli import pipe_rows
    from inferry.protocols.openai import pipelines
    from inferry.system.concurrency import bursts
    from inferry.system.jsonl import BLOCK, encode_line

    task = pipelines.read_task(task)
    limits = Limits().with_flags(limit or [])
    parameters = dict(_read_parameter(task, flag) for flag in parameter or [])
    if model_options.pop("truncate", False):  # For a pipeline, it is a parameter of the task.
        parameters["truncate"] = True
    pipelines.read_parameters(task, parameters)
    source = _file_or_none(source)
    output_file = _file_or_none(output)
    rows = 0
    failed = 0
    with contextlib.ExitStack() as stack:
        stream, size = _open_input(stack, source, output_file)
        chosen = pipe_rows.choose_format(input_format, source, task, column or [])
        if size <= BLOCK:  # One read takes it all, so only rows can show progress.
            size = 0
        display = terminal.ProgressDisplay(bars=bool(output) or not sys.stdout.isatty())
        session = stack.enter_context(terminal.open_session(display, memory=memory, limits=limits))
        pipeline = session.pipeline(task, model, **model_options, **parameters)
        terminal.note(f"{model}: {pipeline.metadata().model.summary()}")
        if chosen == "csv":
            tensors = pipeline.metadata().inputs
            reader = pipe_rows.csv_rows(stream, limits, task, column or [], tensors)
        elif chosen == "text":
            reader = pipe_rows.text_rows(stream, limits)
        else:
            reader = pipe_rows.jsonl_rows(stream, limits)
        sink = stack.enter_context(_open(output_file, "wb")) if output_file else sys.stdout.buffer
        waiting: deque[PipeRow] = deque()  # The rows whose results have not come yet.

        def inputs(burst: "Iterator[PipeRow]") -> Iterator[object]:
            for row in burst:
                waiting.append(row)
                yield row.input

        began = time.monotonic()
        for burst in bursts(reader):
            for result in pipeline.map(inputs(burst), return_errors=True):
                row = waiting.popleft()
                sink.write(encode_line(_record(row, result)) + b"\n")
                rows += 1
                if isinstance(result, InferryError):
                    failed += 1
                if rows % FLUSH_ROWS == 0 or not waiting:
                    sink.flush()
                    if size:  # Reading runs ahead, and the whole size would close the bar.
                        display(Progress(task, min(row.position, size - 1), size))
                    else:
                        display(Progress(task, rows, 0, "rows"))
        seconds = time.monotonic() - began
        statistics = pipeline.statistics()
    if as_json:
        summary = {"rows": rows, "failed": failed, "seconds": seconds, "statistics": statistics}
        terminal.note(msgspec.json.encode(summary).decode())
    else:
        terminal.note(f"{terminal.count(rows, 'row')} in {seconds:.1f} s, of which {failed} failed")
    if failed:
        raise Exit(1)


def _read_parameter(task: str, flag: str) -> tuple[str, Any]:
    """Reads NAME=VALUE.

    The value is text if the parameter takes text, and it does not look like a JSON list, string or
    null. Otherwise it is JSON, if it parses as that.
    """
    from inferry.protocols.openai.pipelines import read_parameters

    name, equals, text = flag.partition("=")
    if not equals:
        checks.refuse("parameter", "NAME=VALUE", flag)
    with contextlib.suppress(InvalidRequestError):
        read_parameters(task, {name: text})
        if not text.startswith(("[", '"')) and text != "null":
            return name, text
    try:
        return name, json.loads(text)
    except ValueError:
        return name, text


def _file_or_none(path: Path | None) -> Path | None:
    """None stands for standard input or output, which the user may also write as "-"."""
    return None if str(path) == "-" else path


def _open(path: Path, mode: str) -> Any:
    try:
        return path.open(mode)
    except OSError as error:
        raise InferryError(f"cannot open {printable(path)}: {error.strerror}") from None


def _open_input(
    stack: contextlib.ExitStack, source: Path | None, output: Path | None
) -> tuple[BinaryIO, int]:
    """The stream, and its size if it is a file."""
    if source is None and sys.stdin.isatty():
        raise InvalidRequestError("give the rows with --input, or through a pipe", param="input")
    stream = stack.enter_context(_open(source, "rb")) if source else sys.stdin.buffer
    # With no buffer it has no lock, which a thread that waits for more would hold at the exit.
    stream = getattr(stream, "raw", stream)
    read = os.fstat(stream.fileno())
    if not stat.S_ISREG(read.st_mode):
        return stream, 0
    with contextlib.suppress(OSError):
        written = output.stat() if output else os.fstat(sys.stdout.fileno())
        if os.path.samestat(read, written):
            raise InvalidRequestError("the output is the same file as the input", param="output")
    return stream, read.st_size


def _record(row: "PipeRow", result: Any) -> dict[str, Any]:
    """The row with its result, which replaces any output or error from an earlier run."""
    fields = {key: value for key, value in row.fields.items() if key not in ("output", "error")}
    if isinstance(result, InferryError):
        return fields | {"error": {"code": result.code, "message": str(result), "line": row.line}}
    return fields | {"output": result.tolist() if hasattr(result, "tolist") else result}
