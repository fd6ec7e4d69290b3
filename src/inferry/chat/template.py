"""A checkpoint's chat template, rendered in a sandbox as transformers would render it."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import CheckpointError, InvalidRequestError

Json = dict[str, Any]

_PROBE = "the probing text"


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_environment = sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
)
_environment.filters["tojson"] = _tojson
_environment.globals["raise_exception"] = _raise_exception
_environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], model: str) -> None:
        self.source = source
        self._special_tokens, self._model = special_tokens, model

    def mentions(self, word: str) -> bool:
        return word in self.source

    @cached_property
    def takes_tools(self) -> bool:
        tree = self._template.environment.parse(self.source)
        return "tools" in meta.find_undeclared_variables(tree)

    def render(self, messages: list[Json], variables: Json) -> str:
        """Each content is a list of parts. A template that takes only text gets them joined."""
        if not self._takes_parts:
            messages = [
                message
                | {"content": "\n".join(part.get("text", "") for part in message["content"])}
                for message in messages
            ]
        return self._render(messages, variables)

    @cached_property
    def _template(self) -> jinja2.Template:
        try:
            return _environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template of {self._model} is damaged: {error}"
            ) from None

    @cached_property
    def _takes_parts(self) -> bool:
        """Some templates loop over the parts, and drop a plain string without a word."""

        def shows(*roles: str) -> bool:
            messages = [
                {"role": role, "content": [{"type": "text", "text": _PROBE}]} for role in roles
            ]
            try:
                text = self._render(messages, {})
            except InvalidRequestError:
                return False
            return (
                text.count(_PROBE) == len(roles) and "'type'" not in text and '"type"' not in text
            )

        return shows("user", "assistant", "user")

    def _render(self, messages: list[Json], variables: Json) -> str:
        template = self._template
        defaults = self._special_tokens | {"tools": None, "documents": None}
        try:
            return template.render(defaults | variables | {"messages": messages})
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(
                f"the model's chat template refuses these messages: {error}", param="messages"
            ) from None


def read_templates(
    checkpoint: Checkpoint, config: Json, special_tokens: dict[str, str]
) -> dict[str, ChatTemplate]:
    """By name: `default`, and in a few checkpoints `tool_use`."""
    declared = config.get("chat_template")
    declared = declared or checkpoint.read_optional("chat_template.json").get("chat_template")
    sources: dict[Any, Any] = {"default": declared}
    if isinstance(declared, list):
        named = (entry for entry in declared if isinstance(entry, dict))
        sources = {str(entry.get("name")): entry.get("template") for entry in named}
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    sources |= {
        name: checkpoint.read_text(file) for name, file in files.items() if checkpoint.has(file)
    }
    return {
        name: ChatTemplate(source, special_tokens, checkpoint.source)
        for name, source in sources.items()
        if source and isinstance(source, str)
    }
