"""Translates an Ollama TEMPLATE, which is in Go's template language, into a Jinja chat template.

The result writes conversations of text as Ollama does. It is given no tools and no calls, so a
model with such a template is asked for calls in the generic format.
"""

import json
import re
from dataclasses import dataclass, field

MOST_CHARACTERS = 2**17
MOST_DEPTH = 16  # Of blocks, and of brackets. Python compiles only 20 loops within each other.

_STRING = r'"(?:\\.|[^"\\])*+"|`[^`]*+`'
_ACTION = re.compile(
    rf"{{{{(?P<trim_before>-\s)?(?:/\*.*?\*/|(?P<body>(?:{_STRING}|[^\"`])*?))"
    r"(?P<trim_after>\s-)?}}",
    re.DOTALL,
)
_WORD = re.compile(rf"{_STRING}|:=|[(=,|]|\)[\w.]*|[^\s()=,|:]+", re.DOTALL)
_VALUE = re.compile(r"(?P<variable>\$\w*)?(?P<fields>(\.[A-Za-z_]\w*)*|\.)", re.ASCII)
_PROMPT_ALONE = re.compile(r"\s*({{-?\s*\.Prompt\s*-?}}\s*)?")  # Ollama's way to have no template.
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_OPERATORS = {"and": "and", "or": "or", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# Ollama joins neighbours that have the same role, and gathers all system messages in `.System`.
_GATHER = """\
{% set go = namespace(messages=[], system=[]) %}
{% for message in messages if message.role in ("system", "user", "assistant") %}
{% set text = message.content ~ "" %}
{% if message.role == "system" %}{% set _ = go.system.append(text) %}{% endif %}
{% if go.messages and go.messages[-1].Role == message.role %}
{% set text = go.messages.pop().Content ~ "\\n\\n" ~ text %}
{% endif %}
{% set _ = go.messages.append({"Role": message.role, "Content": text}) %}
{% endfor %}
"""
_ALL_AT_ONCE = """\
{{ whole({"Messages": go.messages, "System": go.system | join("\\n\\n"), "Response": ""}) }}"""
# An older template has no `.Messages`. It is run for each exchange, and the last is left open.
_BY_EXCHANGES = """\
{% set empty = {"System": "", "Prompt": "", "Response": ""} %}
{% set go.turn = empty %}
{% for message in go.messages %}
{% set has_ended = go.turn.Response or (message.Role == "system" and go.turn.Prompt) %}
{% if has_ended and message.Role != "assistant" %}{{ whole(go.turn) }}{% set go.turn = empty %}
{% endif %}
{% set key = {"system": "System", "user": "Prompt", "assistant": "Response"}[message.Role] %}
{% set go.turn = dict(go.turn, **{key: message.Content}) %}
{% endfor %}
{{ begun(go.turn) }}"""
# The fields that say whether thinking was asked for.
_THINKING = {"Think": "(enable_thinking is true)", "IsThinkSet": "(enable_thinking is boolean)"}


class GoTemplateError(Exception):
    """The template is damaged, or uses a part of Go's language that is not translated."""


Piece = str | list[str]  # Plain text, or the words of an action.


def to_jinja(source: str) -> str | None:
    """None for a template that only passes the prompt on."""
    if len(source) > MOST_CHARACTERS:
        raise GoTemplateError(f"it has more than {MOST_CHARACTERS} characters")
    if _PROMPT_ALONE.fullmatch(source):
        return None
    pieces = _split(source)
    if _place_of(pieces, "Messages") is not None:
        return _GATHER + _macro("whole", pieces) + _ALL_AT_ONCE
    response = _place_of(pieces, "Response")
    if response is None:
        response = len(pieces)
        pieces.append([".Response"])
    begun = _macro("begun", pieces[: response + 1], is_cut=True)
    return _GATHER + _macro("whole", pieces) + begun + _BY_EXCHANGES


def _split(source: str) -> list[Piece]:
    pieces: list[Piece] = []
    position = 0
    trims_next = False
    while position < len(source):
        start = source.find("{{", position)
        action = _ACTION.match(source, start) if start >= 0 else None
        if start >= 0 and not action:
            raise GoTemplateError("an action has no end")
        text = source[position : start if action else None]
        if trims_next:
            text = text.lstrip(" \t\r\n")
        if action and action["trim_before"]:
            text = text.rstrip(" \t\r\n")
        pieces.append(text)
        if not action:
            break
        pieces.append(_WORD.findall(action["body"] or ""))
        trims_next = bool(action["trim_after"])
        position = action.end()
    return [piece for piece in pieces if piece]


def _place_of(pieces: list[Piece], name: str) -> int | None:
    """The first action that reads this field."""
    for place, piece in enumerate(pieces):
        if isinstance(piece, list) and not {f".{name}", f"$.{name}"}.isdisjoint(piece):
            return place
    return None


def _macro(name: str, pieces: list[Piece], *, is_cut: bool = False) -> str:
    writer = _Writer()
    body = "".join(map(writer.write, pieces))
    while writer.is_in_block:
        if not is_cut:
            raise GoTemplateError("a block has no end")
        body += writer.write(["end"])
    return f"{{% macro {name}(root) %}}{body}{{% endmacro %}}\n"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass
class _Scope:
    """The template itself, or a block that has begun and not yet ended."""

    closing: str  # Its last tag in Jinja.
    dot: str  # The Jinja for Go's `.` within it.
    variables: dict[str, str] = field(default_factory=dict)


class _Writer:
    """Gives the Jinja for each piece in turn.

    Go's variables can be changed from within a loop, so each is a field of the namespace `go`.
    """

    def __init__(self) -> None:
        self._scopes = [_Scope("", "root", {"$": "root"})]
        self._count = 0

    @property
    def is_in_block(self) -> bool:
        return len(self._scopes) > 1

    def write(self, piece: Piece) -> str:
        if isinstance(piece, str):
            return f"{{{{ {_literal(piece)} }}}}"
        match piece:
            case ["if" | "with" | "range" as keyword, *words]:
                return self._begin(keyword, words)
            case ["else" | "end", *_] if not self.is_in_block:
                raise GoTemplateError(f"it has an {piece[0]} outside any block")
            case ["else", *words]:
                self._scopes[-1].dot = self._scopes[-2].dot
                if words[:1] == ["if"]:
                    return f"{{% elif {self._pipeline(words[1:])} %}}"
                if words:
                    raise GoTemplateError(f"it has else {words[0][:20]}")
                return "{% else %}"
            case ["end"]:
                return self._scopes.pop().closing
            case ["break" | "continue" as keyword]:
                return f"{{% {keyword} %}}"
            case [name, ":=", *words]:
                value = self._pipeline(words)
                return f"{{% set {self._declare(name)} = {value} %}}"
            case [name, "=", *words]:
                return f"{{% set {self._variable(name)} = {self._pipeline(words)} %}}"
        return f"{{{{ {self._pipeline(piece)} }}}}"

    def _begin(self, keyword: str, words: list[str]) -> str:
        """A block may first declare variables, as in `range $index, $item := .Messages`."""
        names = []
        if ":=" in words:
            place = words.index(":=")
            names = [word for word in words[:place] if word != ","]
            words = words[place + 1 :]
        if len(self._scopes) > MOST_DEPTH:
            raise GoTemplateError("its blocks are nested too deeply")
        value = self._pipeline(words)
        scope = _Scope("{% endif %}", self._scopes[-1].dot)
        self._scopes.append(scope)
        subject = self._declare(names[-1] if names else "")
        if keyword != "if":
            scope.dot = subject
        if keyword != "range":
            return f"{{% set {subject} = {value} %}}{{% if {subject} %}}"
        scope.closing = "{% endfor %}"
        tags = f"{{% for item in {value} %}}{{% set {subject} = item %}}"
        if len(names) == 2:
            tags += f"{{% set {self._declare(names[0])} = loop.index0 %}}"
        return tags

    def _declare(self, name: str) -> str:
        self._count += 1
        self._scopes[-1].variables[name] = f"go.v{self._count}"
        return self._variable(name)

    def _variable(self, name: str) -> str:
        for scope in reversed(self._scopes):
            if name in scope.variables:
                return scope.variables[name]
        raise GoTemplateError(f"it never declares {name[:50]}")

    def _pipeline(self, words: list[str]) -> str:
        """A command's result is the last argument of the one after the `|`."""
        # For each open bracket: the function, if any, then its arguments, and then what is piped.
        commands: list[list[str]] = [[]]
        piped: list[list[str]] = [[]]
        for word in words:
            if word == "(" and len(commands) <= MOST_DEPTH:
                commands.append([])
                piped.append([])
            elif word.startswith(")") and len(commands) > 1:
                value = _call(commands.pop() + piped.pop())
                commands[-1].append(_with_fields(value, word[1:]))
            elif word == "|":
                piped[-1] = [_call(commands[-1] + piped[-1])]
                commands[-1] = []
            else:
                commands[-1].append(self._term(word))
        if len(commands) > 1:
            raise GoTemplateError("a bracket is never closed")
        return _call(commands[0] + piped[0])

    def _term(self, word: str) -> str:
        """A function's name stays as it is, and any value is put in brackets."""
        if word in _CONSTANTS or re.fullmatch(r"-?[0-9]{1,9}", word):
            return f"({_CONSTANTS.get(word) or int(word)})"
        if word[0] == "`":
            return f"({_literal(word[1:-1])})"
        if word[0] == '"':
            try:
                return f"({_literal(json.loads(word, strict=False))})"
            except ValueError:
                raise GoTemplateError(f"it has the string {word[:50]}") from None
        if word.isidentifier():
            return word
        found = _VALUE.fullmatch(word)
        if not found:
            raise GoTemplateError(f"it has {word[:50]}")
        variable = found["variable"]
        value = self._variable(variable) if variable else self._scopes[-1].dot
        return _with_fields(value, found["fields"])


def _with_fields(value: str, fields: str) -> str:
    if value == "root" and fields[1:] in _THINKING:
        return _THINKING[fields[1:]]
    return "(" + value + "".join(f"[{_literal(name)}]" for name in fields.split(".") if name) + ")"


def _call(command: list[str]) -> str:
    match command:
        case [value] if value.startswith("("):
            return value
        case [name, *arguments] if name in _OPERATORS and arguments:
            return "(" + f" {_OPERATORS[name]} ".join(arguments) + ")"
        case ["eq", first, *others]:
            return f"({first} in [{', '.join(others)}])"
        case ["not", value]:
            return f"(not {value})"
        case ["len", value]:
            return f"({value} | length)"
        case ["index", value, *keys]:
            return "(" + value + "".join(f"[{key}]" for key in keys) + ")"
        case ["slice", value, start, *stop]:
            return f"({value}[{start}:{''.join(stop[:1])}])"
        case ["print", *arguments] if arguments:
            return "(" + " ~ ".join(arguments) + ")"
        case ["printf", pattern, *arguments]:
            return f"({pattern} | replace('%v', '%s') | format({', '.join(arguments)}))"
        case ["currentDate"]:
            return "(strftime_now('%Y-%m-%d'))"
    # Most other functions are in a template's branches for tools, which are never taken.
    message = f"Ollama's template uses {' '.join(command[:1]):.50}, which is not supported"
    return f"(raise_exception({_literal(message)}))"
