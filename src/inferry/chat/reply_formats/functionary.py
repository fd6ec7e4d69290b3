"""The formats of Functionary v3.1, and of v3.2, in which each part names whom it is for:

<function=f>{"a": "x"}</function>

>>>all
Text>>>f
{"a": "x"}
"""

import re

from inferry.chat.reply_formats.channels import Channel, ChannelFormat
from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.json_calls import JsonArguments
from inferry.chat.reply_formats.tagged import TaggedFormat


class Functionary31(TaggedFormat):
    name = "functionary_v3_1"
    calls = CallList.each_after("<function=", NamedCall("$name>", JsonArguments(), "</function>"))
    end_tokens = ("<|eom_id|>",)


class Functionary32(ChannelFormat):
    name = "functionary_v3_2"
    start = ">>>"
    end = ""
    header_ends = ("\n",)
    thinking_header = None
    text_header = preamble_header = "all$newline"
    call_headers = ("$name$newline",)

    def resembles(self, reply: str) -> bool:
        return self.start in reply

    def channel(self, header: str) -> Channel | None:
        if header == "all\n":
            return Channel("text")
        return Channel("call", header.strip()) if re.fullmatch(r"[\w.-]+\n", header) else None
