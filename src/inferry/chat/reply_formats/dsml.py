"""The formats of DeepSeek V3.2 and V4, which differ only in the tag around all calls:

<｜DSML｜invoke name="f">
<｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter>
</｜DSML｜invoke>
"""

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments
from inferry.chat.reply_formats.tagged import TaggedFormat

ARGUMENTS = TagArguments(
    '<｜DSML｜parameter name="$key" string="$type">',
    "</｜DSML｜parameter>",
    type_word=lambda kind: "true" if kind == "string" else "false",
)
CALL = NamedCall('<｜DSML｜invoke name="$name">\n', ARGUMENTS, "</｜DSML｜invoke>\n")


class DeepSeekV32(TaggedFormat):
    name = "deepseek_v3_2"
    calls = CallList("<｜DSML｜function_calls>\n", CALL, closing="</｜DSML｜function_calls>")


class DeepSeekV4(TaggedFormat):
    name = "deepseek_v4"
    calls = CallList("<｜DSML｜tool_calls>\n", CALL, closing="</｜DSML｜tool_calls>")
