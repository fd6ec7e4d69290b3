"""The format of Muse. Its messages, each after <|start|>assistant, name whom they are for:

 to=self<|message|>Hm.<|eom|>
 to=f<|message|><atem:function_calls>
<atem:invoke name="f">
<atem:parameter name="a">x</atem:parameter>
</atem:invoke>
</atem:function_calls><|eom|>
"""

import re

from inferry.chat.messages import Json
from inferry.chat.reply_formats.channels import Channel, ChannelFormat
from inferry.chat.reply_formats.syntax.calls import NamedCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments

RECIPIENT = re.compile(r"\s*(?:to=([^\s<]+))?\s*<\|message\|>")


class Muse(ChannelFormat):
    name = "muse"
    start = "<|start|>assistant"
    end = "<|eom|>"
    header_ends = ("<|message|>",)
    thinking_header = " to=self<|message|>"
    text_header = " to=user<|message|>"
    preamble_header = " to=commentary<|message|>"
    call_headers = (" to=$name<|message|>",)
    call = NamedCall(
        '<atem:function_calls>\n<atem:invoke name="$name">\n',
        TagArguments('<atem:parameter name="$key">', "</atem:parameter>"),
        "</atem:invoke>\n</atem:function_calls>",
    )
    end_tokens = ("<|eot|>",)
    efforts = ("minimal", "low", "medium", "high")

    def channel(self, header: str) -> Channel | None:
        found = RECIPIENT.fullmatch(header)
        if found is None:
            return None
        if found[1] in (None, "user", "commentary"):
            return Channel("text")
        return Channel("thinking") if found[1] == "self" else Channel("call", found[1])

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        variables = super().thinking_variables(None, "low" if enabled is False else effort)
        variables["reasoning_strength"] = variables.get("reasoning_effort")
        return variables | {"disable_reasoning": enabled is False}
