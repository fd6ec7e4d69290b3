"""The formats of Command R7B and of Cohere's later models, which differ in the tags around text:

<|START_THINKING|>Hm.<|END_THINKING|><|START_ACTION|>[
    {"tool_call_id": "0", "tool_name": "f", "parameters": {"a": "x"}}
]<|END_ACTION|>
"""

from inferry.chat.messages import Json
from inferry.chat.reply_formats.syntax.calls import CallList
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat

CALL = JsonCall("tool_name", "parameters", first_member='"tool_call_id": "$index", ')


class CommandR7b(TaggedFormat):
    name = "command_r7b"
    thinking = ThinkingTags("<|START_THINKING|>", "<|END_THINKING|>")
    text_opening = "<|START_RESPONSE|>"
    text_closings: tuple[str, ...] = ("<|END_RESPONSE|>",)
    calls = CallList("<|START_ACTION|>~[\n", CALL, ",\n", "\n]~<|END_ACTION|>")


class Cohere2(CommandR7b):
    name = "cohere2"
    text_opening = "<|START_TEXT|>"
    text_closings = ("<|END_TEXT|>",)

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        return {} if enabled is None else {"reasoning": enabled}
