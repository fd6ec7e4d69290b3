"""A response's tools, as the plain functions that a model knows.

A tool in a namespace is shown under a joined name, and a custom tool as a function of one string.
A hosted tool is hidden, since nothing here could run it.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from inferry.core import checks
from inferry.core.chat import Tool, ToolChoice
from inferry.protocols.errors import unsupported_type
from inferry.protocols.fields import Json
from inferry.protocols.openai.responses.body import (
    AnyToolChoice,
    CustomFormat,
    FlatTool,
    SingleTool,
)

CALLABLE_TYPES = ("function", "custom")
CUSTOM_ARGUMENT = "input"
LONGEST_NAMESPACE = 256  # In characters. It is repeated in the name of each of its tools.
# A `$` at the end that is not escaped. The group has any escaped backslashes before it.
_END_ANCHOR = re.compile(r"(?<!\\)((?:\\\\)*+)\$\Z")


def shown_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool. It keeps to the characters that call syntaxes allow."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Callee(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    """The tools of one request, with the way back from the model's name for each."""

    def __init__(self, placed_tools: Iterable[tuple[str, FlatTool]]) -> None:
        self.ignored: list[str] = []  # The places of what has no effect.
        self._tools: list[Tool] = []
        self._callees: dict[str, Callee] = {}  # By shown name.
        self._shown_names: dict[str, list[str]] = {}  # By the name without its namespace.
        for place, tool in placed_tools:
            if tool.type == "namespace":
                self._add_namespace(tool, place)
            elif tool.type in CALLABLE_TYPES:
                self._add(tool, place)
            else:
                self.ignored.append(place)

    def callee(self, called: str) -> Callee:
        """The tool that the model has called, which it may have made up."""
        return self._callees.get(self._resolve(called), Callee(called))

    def select(self, choice: AnyToolChoice, parallel: bool) -> tuple[list[Tool], ToolChoice]:
        """The tools that the model is shown, and what it may do with them."""
        if isinstance(choice, str):
            return self._tools, ToolChoice(choice, parallel=parallel)
        if choice.type in CALLABLE_TYPES:
            name = choice.name or checks.refuse("tool_choice.name", "a tool's name", choice.name)
            forced = self._resolve(shown_name(choice.namespace, name))
            return self._tools, ToolChoice("required", forced, parallel=False)
        if choice.type != "allowed_tools":
            raise unsupported_type("tool_choice", choice.type)
        allowed = self._allowed_names(choice.tools)
        shown = [tool for tool in self._tools if tool.name in allowed]
        return shown, ToolChoice(choice.mode, parallel=parallel)

    def _allowed_names(self, allowed: list[FlatTool]) -> set[str]:
        """The shown names of these tools, and of all the tools in these namespaces."""
        namespaces = {tool.name for tool in allowed if tool.type == "namespace" and tool.name}
        names = {name for name, callee in self._callees.items() if callee.namespace in namespaces}
        for index, tool in enumerate(allowed):
            if tool.type in CALLABLE_TYPES:
                param = f"tool_choice.tools[{index}].name"
                names.add(checks.one_of(param, self._resolve(tool.name or ""), self._callees))
        return names

    def _resolve(self, name: str) -> str:
        """A tool's shown name. Its namespace may be left out, if no other tool has its name."""
        if name in self._callees:
            return name
        alike = self._shown_names.get(name, [])
        return alike[0] if len(alike) == 1 else name

    def _add_namespace(self, namespace: FlatTool, place: str) -> None:
        name = namespace.name
        if not name or len(name) > LONGEST_NAMESPACE:
            checks.refuse(f"{place}.name", f"1 to {LONGEST_NAMESPACE} characters", name)
        preface = None
        if namespace.description:
            preface = f"About the tools named {shown_name(name, '*')}: {namespace.description}"
        for index, tool in enumerate(namespace.tools or []):
            inner_place = f"{place}.tools[{index}]"
            if tool.type not in CALLABLE_TYPES:
                raise unsupported_type(inner_place, tool.type)
            self._add(tool, inner_place, name, preface)
            preface = None  # Once is enough, and it may be long.

    def _add(
        self, tool: SingleTool, place: str, namespace: str | None = None, preface: str | None = None
    ) -> None:
        name = tool.name or checks.refuse(f"{place}.name", "the tool's name", tool.name)
        for hint in ("defer_loading", "output_schema"):
            if getattr(tool, hint):
                self.ignored.append(f"{place}.{hint}")
        shown = shown_name(namespace, name)
        description = tool.description
        if preface:
            description = f"{preface}\n\n{description or ''}".rstrip()
        is_custom = tool.type == "custom"
        parameters, strict = tool.parameters, tool.strict
        if is_custom:
            parameters, strict = self._custom_parameters(tool.format, f"{place}.format")
        self._tools.append(Tool(shown, description, parameters, strict))
        self._callees[shown] = Callee(name, namespace, is_custom)
        self._shown_names.setdefault(name, []).append(shown)

    def _custom_parameters(self, form: CustomFormat | None, place: str) -> tuple[Json, bool]:
        """The schema of a custom tool's one argument, and whether it must be enforced.

        The model writes that argument as a quoted string. A regular expression can be enforced
        through the quoting, and a Lark grammar cannot.
        """
        argument = {"type": "string", "description": "The tool's whole input, as plain text."}
        if form and form.type == "grammar":
            definition = form.definition or checks.refuse(f"{place}.definition", "a grammar", None)
            if form.syntax == "regex":
                bare = _END_ANCHOR.sub(r"\1", definition.removeprefix("^"))
                argument["pattern"] = f"^(?:{bare})$"
            else:
                argument["description"] += f" It must follow this Lark grammar:\n{definition}"
                self.ignored.append(place)
        schema = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: argument},
            "required": [CUSTOM_ARGUMENT],
            "additionalProperties": False,
        }
        return schema, "pattern" in argument


def describe_tools(tools: Iterable[SingleTool]) -> list[Json]:
    """The tools as a response repeats them, without the hosted ones."""
    described = []
    for tool in tools:
        fields: Json = {"type": tool.type, "name": tool.name, "description": tool.description}
        if tool.type == "function":
            described.append(fields | {"parameters": tool.parameters, "strict": tool.strict})
        elif tool.type == "custom":
            form = msgspec.to_builtins(tool.format or CustomFormat("text"))
            described.append(fields | {"description": tool.description or "", "format": form})
        elif tool.type == "namespace" and isinstance(tool, FlatTool):
            inner = describe_tools(tool.tools or [])
            described.append(fields | {"description": tool.description or "", "tools": inner})
    return described
