"""The format of Tencent's Hy3. Each of its tags ends in `:opensource`, which is left out here:

<tool_calls>
<tool_call>f<tool_sep>
<arg_key>a</arg_key>
<arg_value>x</arg_value>
</tool_call>
</tool_calls>
"""

from inferry.chat.messages import Json
from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat

ARGUMENTS = TagArguments(
    "<arg_key:opensource>$key</arg_key:opensource>\n<arg_value:opensource>",
    "</arg_value:opensource>",
)
CALL = NamedCall(
    "<tool_call:opensource>$name<tool_sep:opensource>\n", ARGUMENTS, "</tool_call:opensource>\n"
)


class Hunyuan(TaggedFormat):
    name = "hunyuan"
    thinking = ThinkingTags("<think:opensource>", "</think:opensource>")
    calls = CallList("<tool_calls:opensource>\n", CALL, closing="</tool_calls:opensource>")
    efforts = ("low", "high")

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        if enabled is False:
            return {"reasoning_effort": "no_think"}
        return super().thinking_variables(None, effort or ("high" if enabled else None))
