"""The chat's commands: their names, their help, and the completion of what follows them."""

import difflib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from inferry.core.errors import InvalidRequestError
from inferry.core.paths import expand_home


class Usage(NamedTuple):
    argument: str  # In brackets if it may be left out.
    help: str


COMMANDS = {
    "/help": Usage("", "Show this help"),
    "/clear": Usage("", "Start afresh, with the same system message"),
    "/system": Usage("[TEXT]", "Show or set the system message; none removes it"),
    "/model": Usage("[MODEL]", "Show the model, or go on with another"),
    "/image": Usage("FILE", "Attach an image to the next message; none removes them"),
    "/save": Usage("[FILE]", "Save the conversation, by default in its last file"),
    "/load": Usage("FILE", "Go on with a saved conversation"),
    "/exit": Usage("", "Leave"),
}
ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit"}
KEYS = {
    "Alt-Enter": 'Begin a new line; or put several between """ and """',
    "Up, Ctrl-R": "Recall or search earlier messages",
    "Tab": "Complete a command, a file or a model",
    "Ctrl-C": "Stop the reply, or empty the line",
    "Ctrl-D": "Leave",
}
# Anything else that begins with a slash, such as a path or a comment, is a message.
COMMAND = re.compile(r"(/(?:[a-z]+|\?))(?:\s+|$)", re.IGNORECASE)


class Command(NamedTuple):
    name: str
    argument: str


def read_command(text: str) -> Command | None:
    """None if the text is a message."""
    match = COMMAND.match(text)
    if not match:
        return None
    typed = match[1].lower()
    name = ALIASES.get(typed, typed)
    if name not in COMMANDS:
        near = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {near[0]}?" if near else "/help lists them."
        raise InvalidRequestError(
            f"there is no command {typed}. {hint} To send it as a message, put a space first"
        )
    argument = text[match.end() :].strip()
    expected = COMMANDS[name].argument
    if argument and not expected:
        raise InvalidRequestError(f"{name} takes nothing after it")
    if not argument and expected and not expected.startswith("["):
        raise InvalidRequestError(f"{name} needs a {expected.lower()} after it")
    return Command(name, argument)


def help_text() -> str:
    commands = [f"{f'{name} {usage.argument}':16}{usage.help}" for name, usage in COMMANDS.items()]
    keys = [f"{key:16}{meaning}" for key, meaning in KEYS.items()]
    return "\n".join([*commands, "", *keys])


def read_path(text: str) -> Path:
    """A path as it was typed, or as a terminal quotes a file that is dropped on it."""
    if "\0" in text:
        raise InvalidRequestError("a file's name cannot have a NUL character")
    try:
        words = shlex.split(text, posix=os.name != "nt")
    except ValueError:  # A lone apostrophe, which is part of the name.
        words = []
    if len(words) == 1 and not os.path.lexists(expand_home(text)):
        text = words[0].strip('"')
    return expand_home(text)


class CommandCompleter(Completer):
    """Completes a command's name, and then its file or its model."""

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if not name.startswith("/"):
            return
        if not space:
            yield from _starting_with(name, list(COMMANDS))
        elif name == "/model":
            from inferry.checkpoints.stores import local_models

            yield from _starting_with(argument, [model.source for model in local_models()])
        elif name in COMMANDS and "FILE" in COMMANDS[name].argument:
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), event)


def _starting_with(typed: str, choices: list[str]) -> Iterator[Completion]:
    """A model is also found by its name without the owner or the store."""
    for choice in choices:
        spellings = (choice, choice.rpartition("/")[2])
        if any(each.lower().startswith(typed.lower()) for each in spellings):
            yield Completion(choice, -len(typed))
