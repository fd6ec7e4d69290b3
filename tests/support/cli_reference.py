"""Writes docs/cli.md from the commands' own help: `make docs`."""

from pathlib import Path

from typer.testing import CliRunner

from inferry.cli.main import app

PAGE = Path(__file__).parents[2] / "docs" / "cli.md"
OPENING = """# Commands

This page lists every command's options, as `inferry COMMAND --help` prints them. A value in
parentheses is the default. The exit status is 0 when a command is done, 1 when it failed, and 2
when it was used wrongly.

`make docs` writes the page from the commands themselves.
"""


def render():
    page = OPENING
    for name in (command.callback.__name__ for command in app.registered_commands):
        text = CliRunner().invoke(app, [name, "--help"], prog_name="inferry", terminal_width=100)
        page += f"\n## {name}\n\n```\n{text.output}```\n"
    return page


if __name__ == "__main__":
    PAGE.write_text(render())
