"""The format of Phi-4 mini:

<|tool_call|>[{"name": "f", "arguments": {"a": "x"}}]<|/tool_call|>
"""

from inferry.chat.reply_formats.firefunction import FireFunction
from inferry.chat.reply_formats.syntax.calls import CallList
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.tagged import TaggedFormat


class Phi4(TaggedFormat):
    name = "phi4"
    calls = CallList("<|tool_call|>~[", JsonCall(), ", ", "]~<|/tool_call|>")
    variants = (FireFunction.calls,)
    invitation = "<|tool|>["
