"""The format of Nemotron Nano v2:

<TOOLCALL>[{"name": "f", "arguments": {"a": "x"}}]</TOOLCALL>
"""

from inferry.chat.reply_formats.syntax.calls import CallList
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.tagged import TaggedFormat


class Nemotron(TaggedFormat):
    name = "nemotron"
    calls = CallList("<TOOLCALL>~[", JsonCall(), ", ", "]~</TOOLCALL>")
    result_opening = "<TOOL_RESPONSE>"
