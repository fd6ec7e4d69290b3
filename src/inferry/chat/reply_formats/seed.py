"""The format of Seed-OSS:

<seed:tool_call>
<function=f>
<parameter=a>x</parameter>
</function>
</seed:tool_call>
"""

from inferry.chat.messages import Json
from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat

ARGUMENTS = TagArguments("<parameter=$key>", "</parameter>")


class Seed(TaggedFormat):
    name = "seed"
    thinking = ThinkingTags("<seed:think>", "</seed:think>")
    calls = CallList.each_after(
        "<seed:tool_call>\n",
        NamedCall("<function=$name>\n", ARGUMENTS, "</function>\n</seed:tool_call>"),
        gap="\n",
    )

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        return {"thinking_budget": 0} if enabled is False else {}
