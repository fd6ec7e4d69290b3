"""Runs a command in this process, which spares the second that a new one takes to start."""

import contextlib
import io

from inferry.cli.main import app


def command(*arguments):
    """Its output. An error is raised, where `main` would print it."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        app(list(map(str, arguments)), standalone_mode=False)
    return output.getvalue()
