"""What a chat model can do, as far as its templates tell. It needs no weights and no vocabulary."""

from typing import NamedTuple

from inferry.chat.reply_formats import FORMATS, choose_format
from inferry.chat.template import read_templates
from inferry.checkpoints.folder import Checkpoint


class ChatAbilities(NamedTuple):
    """How a model's replies will be read."""

    tool_format: str  # A value of the option of that name, or "generic".
    own_format: bool  # False where the model gets the generic format.
    thinks: bool


def chat_abilities(checkpoint: Checkpoint, tool_format: str = "auto") -> ChatAbilities | None:
    """None if the checkpoint has no chat template. It raises if a template is damaged."""
    config = checkpoint.read_optional("tokenizer_config.json")
    templates = read_templates(checkpoint, config, {}).values()
    if not templates:
        return None
    chosen = choose_format(tool_format, templates)
    name = next((name for name, each in FORMATS.items() if each is chosen), "generic")
    thinks = any(template.mentions("<think>") for template in templates)
    return ChatAbilities(name, name != "generic", thinks)
