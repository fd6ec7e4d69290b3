"""Python functions as tools: their schemas, and the checking of a model's arguments."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from inferry.core.class_schemas import closed
from inferry.core.errors import InvalidRequestError

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
TOOL_NAME = re.compile(r"[\w-]+")


class WrongCallError(Exception):
    """A call does not fit the tools. The message is written for the model."""


class FunctionTool:
    """A function that a model may call.

    Its signature gives the parameters, and its docstring describes it and them. The model is not
    shown `*args` and `**kwargs`, nor what `functools.partial` has bound, and cannot set them.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        is_partial = isinstance(function, functools.partial)
        described: Any = function.func if is_partial else function  # type: ignore[attr-defined]
        bound = function.keywords if is_partial else {}  # type: ignore[attr-defined]
        self.name: str = getattr(described, "__name__", type(described).__name__)
        if not TOOL_NAME.fullmatch(self.name):
            raise InvalidRequestError(
                f"a tool needs a name, and {self.name} is none; define it with `def`", param="tools"
            )
        docstring = docstring_parser.parse(inspect.getdoc(described) or "")
        descriptions = {each.arg_name: each.description for each in docstring.params}
        try:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
            self._signature = inspect.Signature(
                [
                    each
                    for each in parameters
                    if each.kind not in VARIADIC and each.name not in bound
                ]
            )
            self._arguments = _arguments_class(self._signature, descriptions)
            schema = self._arguments.model_json_schema(schema_generator=_SchemaGenerator)
        except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0].partition(". Set `")[0]
            raise InvalidRequestError(
                f"{self.name} cannot be a tool, since its parameters have no JSON schema: {cause}",
                param="tools",
            ) from error
        del schema["title"]
        described_function: dict[str, Any] = {"name": self.name}
        if description := (docstring.description or "").strip():
            described_function["description"] = description
        described_function["parameters"] = _inlined(closed(schema))
        self.definition = {"type": "function", "function": described_function}

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call that a model's JSON asks for, with each value as its annotated type."""
        try:
            values = self._arguments.model_validate_json(arguments or "{}")
        except pydantic.ValidationError as error:
            problems = [
                f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}"
                for each in error.errors()
            ]
            raise WrongCallError("; ".join(problems)) from None
        call = self._signature.bind_partial()
        for (field, value), parameter in zip(
            values, self._signature.parameters.values(), strict=True
        ):
            # The function's own default is the very object that it expects, and not a copy.
            if field in values.model_fields_set or isinstance(parameter.default, FieldInfo):
                call.arguments[parameter.name] = value
        call.apply_defaults()
        return functools.partial(self._function, *call.args, **call.kwargs)


def _arguments_class(
    signature: inspect.Signature, descriptions: dict[str, str | None]
) -> type[pydantic.BaseModel]:
    """A class with a field for each parameter, in their order."""
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(signature.parameters.values()):
        kind = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        settings: dict[str, Any] = {"alias": parameter.name}
        if description := descriptions.get(parameter.name):
            settings["description"] = description
        # Numbered, because pydantic keeps names such as `json` and `_hidden` for itself.
        fields[f"argument_{index}"] = (Annotated[kind, pydantic.Field(**settings)], default)
    config = pydantic.ConfigDict(extra="forbid")
    return pydantic.create_model("Arguments", __config__=config, **fields)


class _SchemaGenerator(GenerateJsonSchema):
    """Leaves out the titles that only repeat a name, and the defaults that are not JSON."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """Writes each definition where it is used, since many chat templates follow no `$ref`.

    Only a class that contains itself still needs the definitions.
    """
    definitions = {f"#/$defs/{name}": part for name, part in schema.get("$defs", {}).items()}
    is_recursive = False

    def inline(value: Any, within: tuple[str, ...]) -> Any:
        nonlocal is_recursive
        if isinstance(value, list):
            return [inline(each, within) for each in value]
        if not isinstance(value, dict):
            return value
        reference = value.get("$ref")
        if not (isinstance(reference, str) and reference in definitions):
            return {key: inline(each, within) for key, each in value.items()}
        if reference in within:
            is_recursive = True
            return value
        others = {key: each for key, each in value.items() if key != "$ref"}
        return inline(definitions[reference] | others, (*within, reference))

    result: dict[str, Any] = inline({key: schema[key] for key in schema if key != "$defs"}, ())
    return result | {"$defs": schema["$defs"]} if is_recursive else result
