"""`inferry pipe`: an encoder task over JSON Lines."""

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
    from inferry.system.jsonl import Line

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
    limit: options.Limit = None,
    *,
    model_options: GivenOptions,
    memory: options.Memory = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the statistics as JSON, to standard error.")
    ] = False,
) -> None:
    """Run an encoder task over JSON Lines.

    Each row is {"input": ...}, and comes out with its "output", or with an "error" of its own.
    """
    import msgspec

    from inferry.protocols.openai import pipelines
    from inferry.system.concurrency import bursts
    from inferry.system.jsonl import BLOCK, encode_line, read_lines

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
        if size <= BLOCK:  # One read takes it all, so only rows can show progress.
            size = 0
        display = terminal.ProgressDisplay(bars=bool(output) or not sys.stdout.isatty())
        session = stack.enter_context(terminal.open_session(display, memory=memory, limits=limits))
        pipeline = session.pipeline(task, model, **model_options, **parameters)
        terminal.note(f"{model}: {pipeline.metadata().model.summary()}")
        sink = stack.enter_context(_open(output_file, "wb")) if output_file else sys.stdout.buffer
        waiting: deque[Line] = deque()  # The lines whose results have not come yet.

        def inputs(lines: "Iterator[Line]") -> Iterator[object]:
            for line in lines:
                waiting.append(line)
                yield _input_of(line)

        began = time.monotonic()
        for burst in bursts(read_lines(stream, limits)):
            for result in pipeline.map(inputs(burst), return_errors=True):
                line = waiting.popleft()
                sink.write(encode_line(_record(line, result)) + b"\n")
                rows += 1
                if isinstance(result, InferryError):
                    failed += 1
                if rows % FLUSH_ROWS == 0 or not waiting:
                    sink.flush()
                    if size:  # Reading runs ahead, and the whole size would close the bar.
                        display(Progress(task, min(line.position, size - 1), size))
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


def _input_of(line: "Line") -> object:
    """The line's input; or an error, which the pipeline passes on as its result."""
    if line.error:
        return line.error
    if not isinstance(line.value, dict) or "input" not in line.value:
        return InvalidRequestError(f'line {line.number} is no object with an "input"')
    return line.value["input"]


def _record(line: "Line", result: Any) -> dict[str, Any]:
    """The row with its result, which replaces any output or error from an earlier run."""
    row = line.value if isinstance(line.value, dict) else {}
    row = {key: value for key, value in row.items() if key not in ("output", "error")}
    if isinstance(result, InferryError):
        return row | {"error": {"code": result.code, "message": str(result), "line": line.number}}
    return row | {"output": result.tolist() if hasattr(result, "tolist") else result}
