"""The format of Solar Open. Thinking, text and calls are messages, each after <|begin|>assistant:

<|think|>Hm.<|end|>
<|content|>Text<|end|>
<|tool_calls|><|tool_call:begin|>ID<|tool_call:name|>f<|tool_call:args|>{"a": "x"}<|tool_call:end|>
"""

from inferry.chat.messages import Json
from inferry.chat.reply_formats.base import Thinking
from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.json_calls import JsonArguments
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat

CALL = NamedCall(
    "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",
    JsonArguments(),
    "<|tool_call:end|>",
)


class Solar(TaggedFormat):
    name = "solar"
    thinking = ThinkingTags("<|think|>", "<|end|><|begin|>assistant")
    text_opening = "<|content|>"
    text_closings = ("<|end|>", "<|begin|>assistant")
    calls = CallList("<|tool_calls|>", CALL)
    end_tokens = ("<|calls|>", "<|flush|>")

    def thinking_after(self, prompt: str) -> Thinking:
        # Every prompt ends as thinking does, so only an empty block shows that it is switched off.
        return "never" if prompt.endswith("<|think|><|end|><|begin|>assistant") else "optional"

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        return super().thinking_variables(None, "minimal" if enabled is False else effort)
