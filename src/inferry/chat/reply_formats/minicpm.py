"""The format of MiniCPM 5. A value with `<`, `&` or a line break is wrapped as XML's CDATA:

<function name="f"><param name="a">x</param></function>
"""

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments
from inferry.chat.reply_formats.tagged import TaggedFormat

ARGUMENTS = TagArguments('<param name="$key">', "</param>", gap="~", cdata=True)


class MiniCpm(TaggedFormat):
    name = "minicpm"
    calls = CallList.each_after(
        '<function name="', NamedCall('$name">~', ARGUMENTS, "</function>"), gap="\n"
    )
    result_opening = "<tool_response>"
