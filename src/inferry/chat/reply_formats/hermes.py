"""The format of Hermes, Qwen2.5, Qwen3 and Granite 4. Each call has tags of its own:

<tool_call>
{"name": "f", "arguments": {"a": "x"}}
</tool_call>
"""

from inferry.chat.reply_formats.syntax.calls import CallList
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.tagged import TaggedFormat


class Hermes(TaggedFormat):
    name = "hermes"
    calls = CallList.each_after("<tool_call>\n", JsonCall(tail="\n</tool_call>"), gap="\n")
    variants = (CallList("<tool_call>~[", JsonCall(), ", ", "]~</tool_call>"),)
    result_opening = "<tool_response>"
    invitation = '<tool_call>\n{"name"'
