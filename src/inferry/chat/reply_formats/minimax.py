"""The formats of MiniMax M1 and M2:

<tool_calls>
{"name": "f", "arguments": {"a": "x"}}
</tool_calls>

<minimax:tool_call>
<invoke name="f">
<parameter name="a">x</parameter>
</invoke>
</minimax:tool_call>
"""

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments
from inferry.chat.reply_formats.tagged import TaggedFormat

ARGUMENTS = TagArguments('<parameter name="$key">', "</parameter>")
INVOKE = NamedCall('<invoke name="$name">\n', ARGUMENTS, "</invoke>\n")


class MiniMaxM1(TaggedFormat):
    name = "minimax_m1"
    calls = CallList("<tool_calls>\n", JsonCall(tail="\n"), closing="</tool_calls>")


class MiniMaxM2(TaggedFormat):
    name = "minimax_m2"
    calls = CallList("<minimax:tool_call>\n", INVOKE, closing="</minimax:tool_call>")
