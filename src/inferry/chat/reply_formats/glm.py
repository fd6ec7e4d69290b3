"""The format of GLM 4.5 to 4.7, Ling, Spark and Laguna. Some break the line after each tag:

<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>
"""

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments
from inferry.chat.reply_formats.tagged import TaggedFormat

ARGUMENTS = TagArguments("<arg_key>$key</arg_key>~<arg_value>", "</arg_value>", gap="~")


class Glm(TaggedFormat):
    name = "glm"
    calls = CallList.each_after("<tool_call>", NamedCall("$name~", ARGUMENTS, "</tool_call>"))
    thinks_after_gap = True
    end_tokens = ("<|observation|>",)
    result_opening = "<tool_response>"
