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
from inferry.core import checks
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.system.files import printable

if TYPE_CHECKING:
    from inferry.system.jsonl import Line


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
    truncate: options.Truncate = False,
    limit: options.Limit = None,
    quant: options.Quant = None,
    backend: options.Backend = None,
    device: options.Device = None,
    context: options.Context = None,
    threads: options.Threads = None,
    onnx_file: options.OnnxFile = None,
    onnx_provider: options.OnnxProvider = None,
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

    task, limits = pipelines.read_task(task), Limits().with_flags(limit or [])
    parameters = dict(_read_parameter(task, flag) for flag in parameter or [])
    parameters |= {"truncate": True} if truncate else {}
    pipelines.read_parameters(task, parameters)
    rows = failed = 0
    with contextlib.ExitStack() as stack:
        stream, size = _open_input(stack, source, output)
        size = size if size > BLOCK else 0  # One read takes it all, so only rows show progress.
        display = terminal.ProgressDisplay(bars=bool(output) or not sys.stdout.isatty())
        session = stack.enter_context(terminal.open_session(display, memory=memory, limits=limits))
        pipeline = session.pipeline(
            task,
            model,
            quant=quant,
            backend=backend,
            device=device,
            context=context,
            threads=threads,
            onnx_file=onnx_file,
            onnx_providers=onnx_provider,
            **parameters,
        )
        terminal.note(f"{model}: {pipeline.metadata().model.summary()}")
        sink = (
            sys.stdout.buffer if _is_standard(output) else stack.enter_context(_open(output, "wb"))
        )
        waiting: deque[Line] = deque()

        def inputs(lines: "Iterator[Line]") -> Iterator[object]:
            for line in lines:
                waiting.append(line)
                yield _input_of(line)

        began = time.monotonic()
        for burst in bursts(read_lines(stream, limits)):
            for result in pipeline.map(inputs(burst), return_errors=True):
                line = waiting.popleft()
                sink.write(encode_line(_record(line, result)) + b"\n")
                rows, failed = rows + 1, failed + isinstance(result, InferryError)
                if rows % 32 == 0 or not waiting:
                    sink.flush()
                    done = min(line.position, size - 1)
                    display(Progress(task, done, size) if size else Progress(task, rows, 0, "rows"))
        seconds, statistics = time.monotonic() - began, pipeline.statistics()
    if as_json:
        summary = {"rows": rows, "failed": failed, "seconds": seconds, "statistics": statistics}
        terminal.note(msgspec.json.encode(summary).decode())
    else:
        terminal.note(f"{terminal.count(rows, 'row')} in {seconds:.1f} s, of which {failed} failed")
    if failed:
        raise Exit(1)


def _read_parameter(task: str, flag: str) -> tuple[str, Any]:
    """JSON, where the parameter takes that; otherwise text."""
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


def _is_standard(path: Path | None) -> bool:
    return path is None or str(path) == "-"


def _open(path: Path | None, mode: str) -> Any:
    assert path is not None
    try:
        return path.open(mode)
    except OSError as error:
        raise InferryError(f"cannot open {printable(path)}: {error.strerror}") from None


def _open_input(
    stack: contextlib.ExitStack, source: Path | None, output: Path | None
) -> tuple[BinaryIO, int]:
    """The stream, and its size if it is a file."""
    if _is_standard(source) and sys.stdin.isatty():
        raise InvalidRequestError("give the rows with --input, or through a pipe", param="input")
    # With no buffer it has no lock, which a thread that waits for more would hold at the exit.
    stream = sys.stdin.buffer if _is_standard(source) else stack.enter_context(_open(source, "rb"))
    stream = getattr(stream, "raw", stream)
    read = os.fstat(stream.fileno())
    if not stat.S_ISREG(read.st_mode):
        return stream, 0
    with contextlib.suppress(OSError):
        written = os.fstat(sys.stdout.fileno()) if _is_standard(output) else output.stat()  # type: ignore[union-attr]
        if os.path.samestat(read, written):
            raise InvalidRequestError("the output is the same file as the input", param="output")
    return stream, read.st_size


def _input_of(line: "Line") -> object:
    if line.error or not (isinstance(line.value, dict) and "input" in line.value):
        return line.error or InvalidRequestError(f'line {line.number} is no object with an "input"')
    return line.value["input"]


def _record(line: "Line", result: Any) -> dict[str, Any]:
    """An earlier run's output or error gives way."""
    row = line.value if isinstance(line.value, dict) else {}
    row = {key: value for key, value in row.items() if key not in ("output", "error")}
    if isinstance(result, InferryError):
        return row | {"error": {"code": result.code, "message": str(result), "line": line.number}}
    return row | {"output": result.tolist() if hasattr(result, "tolist") else result}
