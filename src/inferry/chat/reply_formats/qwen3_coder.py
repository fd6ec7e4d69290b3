"""The format of Qwen3-Coder, Qwen3.5 and Nemotron 3. A value is raw, between two line breaks:

<tool_call>
<function=f>
<parameter=a>
x
</parameter>
</function>
</tool_call>
"""

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments
from inferry.chat.reply_formats.tagged import TaggedFormat

ARGUMENTS = TagArguments("<parameter=$key>", "</parameter>", padding="\n")
TAIL = "</function>\n</tool_call>"


class Qwen3Coder(TaggedFormat):
    name = "qwen3_coder"
    calls = CallList.each_after(
        "<tool_call>\n", NamedCall("<function=$name>\n", ARGUMENTS, TAIL), gap="\n"
    )
    # After text, the models often leave the outer tag out.
    variants = (CallList.each_after("<function=", NamedCall("$name>\n", ARGUMENTS, TAIL)),)
    result_opening = "<tool_response>"
