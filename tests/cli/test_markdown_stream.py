"""Streamed Markdown, as an emulated terminal shows it."""

import io
import random
import re

import pytest
from rich.console import Console

from inferry.cli.chat import markup
from inferry.cli.chat.markdown import MarkdownStream

Screen = pytest.importorskip("tests.support.terminal", exc_type=ImportError).Screen

REPLY = """

# A title

Some **bold** text, `a_span`, a List<String> and [a link](https://example.org/a).
Roses are red,
violets are blue.



1. The first item is long enough to be wrapped at this width.
   - 日本語のテキストは二つの桁を使いますから早く折り返します
> A quotation that is also long enough to be wrapped here.

```python
def f(*args, **kwargs):

    '''It's a docstring,
    for two lines.'''
    return __name__  # | no table
```

| Name | Size |
|---|--:|
| **tiny** | 1 |
| a \\| b | 200 | extra |

    indented *code*
---
| not a table"""
SHOWN = """A title

Some bold text, a_span, a List<String>
and a link (https://example.org/a).
Roses are red,
violets are blue.

1. The first item is long enough to be
   wrapped at this width.
   • 日本語のテキストは二つの桁を使いま
     すから早く折り返します
▌ A quotation that is also long enough
▌ to be wrapped here.

```python
def f(*args, **kwargs):

    '''It's a docstring,
    for two lines.'''
    return __name__  # | no table
```

Name    Size
────────────────────
tiny       1
a | b    200   extra

    indented *code*
────────────────────────────────────────
| not a table"""


def stream(text, sizes, *, columns=40, lines=50, close=True):
    """What is sent to the terminal when the text comes in pieces of these sizes."""
    file = io.StringIO()
    console = Console(
        file=file,
        force_terminal=True,
        color_system="standard",
        width=columns,
        height=lines,
        _environ={"TERM": "xterm"},
    )
    markdown = MarkdownStream(console)
    at = 0
    while at < len(text):
        size = sizes()
        markdown.write(text[at : at + size])
        at += size
    if close:
        markdown.close()
    return file.getvalue()


def shown(output, columns=40, lines=50):
    screen = Screen(columns, lines)
    screen.feed(output.replace("\n", "\r\n").encode())
    return screen


@pytest.mark.parametrize(("longest", "lines"), [(2, 50), (9, 4), (60, 10), (10**4, 50)])
def test_a_reply_looks_the_same_however_it_arrives(longest, lines):
    rng = random.Random(longest)
    screen = shown(stream(REPLY, lambda: rng.randint(1, longest), lines=lines), lines=lines)
    assert screen.text == SHOWN
    assert not screen.cursor.hidden


def test_styles():
    screen = shown(stream(REPLY, lambda: 7))
    assert screen.look_of("A title").bold
    assert screen.look_of("bold").bold
    assert not screen.look_of("text,").bold
    assert screen.look_of("a_span").fg == "cyan"
    assert screen.look_of("return").fg == screen.look_of("def").fg != "default"
    assert screen.look_of("for two").fg == screen.look_of("It's").fg != screen.look_of("def").fg


def test_an_unfinished_line_is_shown_at_once():
    output = stream("Done.\n\n- **So** far", lambda: 3, close=False)
    assert shown(output).text == "Done.\n\n• So far"


def test_code_can_be_copied_as_it_was_written():
    line = "\tcc -o " + "long " * 20
    output = stream(f"```\n{line}\n```", lambda: 10**4)
    assert line + "\n" in re.sub(r"\x1b\[[\d;]*m", "", output)


def test_a_long_paragraph_is_wrapped_with_no_seams():
    words = [f"w{number}" for number in range(500)]
    source = "- " + " ".join(f"**{a} {b}**" for a, b in zip(words[::2], words[1::2], strict=True))
    rows = shown(stream(source, lambda: 250, lines=10), lines=10).text.splitlines()
    assert " ".join(rows).split() == ["•", *words]
    assert all(row.startswith("  w") for row in rows[1:])
    assert min(map(len, rows[:-1])) > 40 - len(" w499")


@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        ("", "some words "),
        ("", "x"),
        ("", "*[`"),
        ("", "- an item\n"),
        ("```python\n'''", "a long string\n"),
        ("```\n", "one_line;"),
        ("|a|b|\n|-|-|\n", "| one | two |\n"),
    ],
)
def test_the_cost_is_linear(opening, unit, monkeypatch):
    """It counts what is styled and what is drawn, so that it needs no clock."""
    monkeypatch.setattr("inferry.cli.chat.markdown.LONGEST_PIECE", 100)
    monkeypatch.setattr(markup, "LONGEST_CODE_CONTEXT", 100)
    styled = []
    inline = markup.inline
    monkeypatch.setattr(
        markup, "inline", lambda text, *style: styled.append(text) or inline(text, *style)
    )

    def cost(size):
        styled.clear()
        output = stream(opening + unit * (size // len(unit)), lambda: 30, lines=8)
        return len(output) + sum(map(len, styled))

    assert cost(1500) < 3.6 * cost(500)


@pytest.mark.parametrize(
    "attack",
    [
        "\x1b[2J\x1b]0;title\x07\x9b2J\x08\x0c\u202e",
        "first\rsecond",
        "&#27;[2J &#12; &#13; &#x202e;",
        "<https://example.org/%1B[2J%07>",
        "[a](https://example.org/\x1b]8;;x\x07)",
        "[bold red]rich's own markup[/]",
        "| a |\n|-|\n| &#12;\x1b[2J |",
        "```\x1b[2J\n\x1b[2J\n```",
    ],
)
def test_a_model_cannot_control_the_terminal(attack):
    output = stream(attack, lambda: 2)
    ours = r"\x1b\[[\d;]*m|\x1b\[\?25[hl]|\r?\x1b\[2K|\r?\x1b\[1A|\r(?=\x1b|$)"
    assert not re.findall(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", re.sub(ours, "", output))
    assert "\x1b[1;31m" not in output


def test_no_letter_is_lost():
    rng = random.Random(0)
    marks = [
        "\n",
        "\n\n",
        " ",
        "    ",
        "\n\t",
        "*",
        "**",
        "`",
        "~~",
        "|",
        "|-|\n",
        "- ",
        "> ",
        "# ",
    ]
    marks += ["\n```\n", "<", ">", "[", "]", "![", "\\", "_", "---"]
    for _ in range(30):
        text = "".join(rng.choice(marks) + rng.choice(["", "é", "éé"]) for _ in range(30))
        columns = rng.choice([9, 20, 60])
        output = stream(text, lambda: rng.randint(1, 40), columns=columns)
        assert shown(output, columns).text.count("é") == text.count("é"), (text, columns)
