"""What a chat model can do, as far as its templates tell. It needs no weights and no vocabulary."""

from typing import NamedTuple

from inferry.chat.probe import format_for
from inferry.chat.reply_formats import GENERIC
from inferry.chat.template import read_templates
from inferry.chat.traits import TemplateTraits
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import ROLES


class ChatAbilities(NamedTuple):
    """How a model's replies will be read."""

    tool_format: str  # A value of the option of that name.
    own_format: bool  # False where the model gets the generic format.
    thinks: bool


def chat_abilities(checkpoint: Checkpoint, tool_format: str = "auto") -> ChatAbilities | None:
    """None if the checkpoint has no chat template. It raises if a template is damaged."""
    config = checkpoint.read_optional("tokenizer_config.json")
    templates = read_templates(checkpoint, config, {role: f"<{role}>" for role in ROLES})
    template = templates.get("tool_use") or templates.get("default")
    if template is None:
        return None
    chosen = format_for(tool_format, TemplateTraits(template), lambda spelling: False)
    return ChatAbilities(chosen.name, chosen.name != GENERIC.name, chosen.thinks)
