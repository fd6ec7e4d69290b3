"""The `inferry` command."""

import io
import os
import sys
from typing import Annotated

import typer

from inferry import __version__
from inferry.cli import (
    batch,
    bench,
    doctor,
    image,
    ls,
    ocr,
    perplexity,
    pipe,
    ps,
    pull,
    rm,
    run,
    serve,
    show,
    stop,
)
from inferry.core.errors import ContextLengthError, InferryError, InvalidRequestError

app = typer.Typer(
    help="Run open models on this machine.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    serve.serve,
    ocr.ocr,
    pipe.pipe,
    batch.batch,
    image.image,
    pull.pull,
    ls.ls,
    show.show,
    rm.rm,
    ps.ps,
    stop.stop,
    doctor.doctor,
    bench.bench,
    perplexity.perplexity,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"inferry {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """The exit status is 0 when done, 1 on a failure and 2 on wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model writes more than any code page has.
    try:
        app(prog_name="inferry")
    except InferryError as error:
        print("inferry:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2 if _is_wrong_usage(error) else 1)
    except OSError as error:
        print("inferry:", error, file=sys.stderr)
        os._exit(1)  # If it is the output that failed, flushing it at exit would fail again.


def _is_wrong_usage(error: InferryError) -> bool:
    """An error that names an option is about how the command was used. A long prompt is not."""
    if isinstance(error, ContextLengthError):
        return False
    return isinstance(error, InvalidRequestError) and bool(error.param)
