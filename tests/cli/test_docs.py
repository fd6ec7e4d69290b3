"""What can be checked of the manual without running a model."""

import builtins
import re
import shlex
import symtable

import pytest
import typer.main

from inferry.cli.main import app
from tests.support.cli_reference import PAGE

ROOT = PAGE.parents[1]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
every_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(PAGE.parent.glob("*.md"))], ids=lambda page: page.name
)


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def examples(page, language):
    return "".join(
        code for kind, code in FENCE.findall(page.read_text("utf-8")) if kind == language
    )


@every_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@every_page
def test_a_pages_python_defines_every_name_that_it_uses(page):
    symbols = symtable.symtable(examples(page, "python"), page.name, "exec").get_symbols()
    used = {each.get_name() for each in symbols if not each.is_local()}
    assert used - set(dir(builtins)) == set()


@every_page
def test_commands_parse(page):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"(?:^|\| )inferry (.*)", examples(page, "sh"), re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)
