"""The format for a model whose own syntax no other format knows. It asks for Hermes' calls."""

from inferry.chat.messages import Json
from inferry.chat.reply_formats import spelling
from inferry.chat.reply_formats.hermes import Hermes
from inferry.chat.template import ChatTemplate

# LFM2's templates list tools after these words, which make the model write its calls as Python.
LFM2_TOOL_LIST = "List of tools: "


class Generic(Hermes):
    def template_inputs(
        self, messages: list[Json], tools: list[Json], template: ChatTemplate
    ) -> tuple[list[Json], list[Json]]:
        if not template.mentions(LFM2_TOOL_LIST):
            return super().template_inputs(messages, tools, template)
        # No format parses those calls, so the template is treated as one that knows no tools.
        messages = spelling.spell_history(messages, self.spell_calls, template)
        if tools:
            messages = spelling.spell_tools(messages, tools, self.spell_calls, template)
        return messages, []
