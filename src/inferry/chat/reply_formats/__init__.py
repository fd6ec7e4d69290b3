"""Reply formats: each family's syntax for thinking and tool calls. `base.py` has the contract."""

from collections.abc import Collection

from inferry.chat.reply_formats.base import ReplyFormat
from inferry.chat.reply_formats.generic import Generic
from inferry.chat.reply_formats.hermes import Hermes
from inferry.chat.reply_formats.llama3 import Llama3
from inferry.chat.reply_formats.mistral import Mistral
from inferry.chat.template import ChatTemplate

# By the name that the option `tool_format` gives. The first that recognizes a template gets it.
FORMATS: dict[str, ReplyFormat] = {
    "hermes": Hermes(),
    "mistral": Mistral(),
    "llama3": Llama3(),
}


def choose_format(name: str, templates: Collection[ChatTemplate]) -> ReplyFormat:
    """The format of this name; for `auto`, the one that a model's chat templates write."""
    if name != "auto":
        return FORMATS[name]
    source = "".join(template.source for template in templates)
    for reply_format in FORMATS.values():
        if reply_format.recognizes(source):
            return reply_format
    return Generic()
