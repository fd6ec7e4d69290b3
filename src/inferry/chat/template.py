"""A checkpoint's chat template, rendered in a sandbox as transformers would render it."""

import json
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from inferry.chat.messages import Json
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import QUOTE_MARK
from inferry.core.errors import CheckpointError, InvalidRequestError

# How many fields a template may look up. Some look through all messages for each message, and
# without a bound one request could keep them busy for hours. These steps take a few seconds.
BASE_STEPS = 4_000_000
STEPS_PER_MESSAGE = 200

_ESCAPED_MARK = json.dumps(QUOTE_MARK).strip('"')
_steps_left: ContextVar["count[int]"] = ContextVar("steps_left")


class _OutOfStepsError(Exception):
    pass


class TemplateRefusalError(Exception):
    """The template has raised, with this message."""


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
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)
    return text.replace(_ESCAPED_MARK, QUOTE_MARK) if ensure_ascii else text


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Counts a template's steps. It may also keep a list, as those written for llama.cpp do."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        _take_step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _take_step()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        keeps_list = isinstance(obj, list) and attr in ("append", "pop")
        return keeps_list or super().is_safe_attribute(obj, attr, value)


def _take_step() -> None:
    steps = _steps_left.get(None)  # There is none while Jinja folds constants.
    if steps is not None and next(steps) < 0:
        raise _OutOfStepsError


_environment = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
)
_environment.filters["tojson"] = _tojson
_environment.globals["raise_exception"] = _raise_exception
_environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    """A Jinja program that turns messages into a prompt."""

    def __init__(self, source: str, special_tokens: dict[str, str], model_name: str) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._model_name = model_name

    def mentions(self, word: str) -> bool:
        return word in self.source

    def render(self, messages: list[Json], variables: Json) -> str:
        """The template gets the messages as they are, and may change their lists."""
        template = self._template  # A damaged one is the checkpoint's fault, so it raises here.
        variables = self._special_tokens | {"tools": None, "documents": None} | variables
        reset = _steps_left.set(count(BASE_STEPS + STEPS_PER_MESSAGE * len(messages), -1))
        try:
            return template.render(variables | {"messages": messages})
        except _OutOfStepsError:
            raise InvalidRequestError(
                f"the model's chat template needs too many steps for {len(messages)} messages; "
                "send a shorter conversation",
                param="messages",
            ) from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateRefusalError(error) from None
        finally:
            _steps_left.reset(reset)

    @cached_property
    def _template(self) -> jinja2.Template:
        try:
            return _environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template of {self._model_name} is damaged: {error}"
            ) from None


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
