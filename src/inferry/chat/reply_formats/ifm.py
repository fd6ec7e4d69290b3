"""The format of IFM's K2 Horizon:

<ifm|tool_calls>
<ifm|tool_call>f
<ifm|arg_key>a</ifm|arg_key>
<ifm|arg_value>x</ifm|arg_value>
</ifm|tool_call>
</ifm|tool_calls>
"""

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat

ARGUMENTS = TagArguments("<ifm|arg_key>$key</ifm|arg_key>\n<ifm|arg_value>", "</ifm|arg_value>")
CALL = NamedCall("<ifm|tool_call>$name\n", ARGUMENTS, "</ifm|tool_call>\n")


class Ifm(TaggedFormat):
    name = "ifm"
    thinking = ThinkingTags("<ifm|think>", "</ifm|think>")
    calls = CallList("<ifm|tool_calls>\n", CALL, closing="</ifm|tool_calls>")
    efforts = ("high",)  # Each of the others has thinking tags of its own.
