"""A checkpoint's chat template, rendered in a sandbox as transformers would render it."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from inferry.chat.messages import Json, joined_text, text_part
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import CheckpointError, InvalidRequestError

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
    """A Jinja program that turns messages into a prompt, and what probing has shown of it."""

    def __init__(self, source: str, special_tokens: dict[str, str], model_name: str) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._model_name = model_name
        self._accepted_roles: dict[tuple[str, ...], bool] = {}

    def mentions(self, word: str) -> bool:
        return word in self.source

    @cached_property
    def takes_tools(self) -> bool:
        tree = self._template.environment.parse(self.source)
        return "tools" in meta.find_undeclared_variables(tree)

    def accepts_roles(self, *roles: str) -> bool:
        """Whether it renders messages of these roles, in this order, without raising."""
        if roles not in self._accepted_roles:
            messages = [self._shaped(_probing_message(role)) for role in roles]
            self._accepted_roles[roles] = self._probe(messages) is not None
        return self._accepted_roles[roles]

    def render(self, messages: list[Json], variables: Json) -> str:
        """Each content is a list of parts. A template that takes only text gets them joined."""
        return self._render([self._shaped(message) for message in messages], variables)

    def _shaped(self, message: Json) -> Json:
        """The message, with its content in a shape of which the template shows all."""
        if not self._takes_parts:
            return message | {"content": joined_text(message)}
        parts = message["content"]
        several_texts = len(parts) > 1 and all("text" in part for part in parts)
        if message["role"] == "system" and several_texts and self._drops_system_parts:
            return message | {"content": [text_part(joined_text(message))]}
        return message

    @cached_property
    def _template(self) -> jinja2.Template:
        try:
            return _environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template of {self._model_name} is damaged: {error}"
            ) from None

    @cached_property
    def _takes_parts(self) -> bool:
        """Some templates loop over the parts, and drop a plain string without a word."""
        messages = [_probing_message(role) for role in ("user", "assistant", "user")]
        text = self._probe(messages)
        if text is None:
            return False
        prints_the_list = "'type'" in text or '"type"' in text
        return text.count(_PROBE) == len(messages) and not prints_the_list

    @cached_property
    def _drops_system_parts(self) -> bool:
        """Gemma 3's template shows only the first part of a system message."""
        system = {"role": "system", "content": [text_part(_PROBE), text_part(_PROBE)]}
        text = self._probe([system, {"role": "user", "content": [text_part("Hello")]}])
        return text is not None and text.count(_PROBE) == 1

    def _probe(self, messages: list[Json]) -> str | None:
        """None if the template refuses the messages."""
        try:
            return self._render(messages, {})
        except InvalidRequestError:
            return None

    def _render(self, messages: list[Json], variables: Json) -> str:
        template = self._template  # A damaged one is the checkpoint's fault, so it raises here.
        defaults = self._special_tokens | {"tools": None, "documents": None}
        try:
            return template.render(defaults | variables | {"messages": messages})
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(
                f"the model's chat template refuses these messages: {error}", param="messages"
            ) from None


def _probing_message(role: str) -> Json:
    return {"role": role, "content": [text_part(_PROBE)]}


def read_templates(
    checkpoint: Checkpoint, config: Json, special_tokens: dict[str, str]
) -> dict[str, ChatTemplate]:
    """A checkpoint's templates by name: `default`, and in a few checkpoints `tool_use`."""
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
    for name, file in files.items():
        if checkpoint.has(file):
            sources[name] = checkpoint.read_text(file)
    return {
        name: ChatTemplate(source, special_tokens, checkpoint.source)
        for name, source in sources.items()
        if source and isinstance(source, str)
    }
