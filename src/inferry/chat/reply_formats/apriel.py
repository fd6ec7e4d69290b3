"""The format of Apriel Thinker:

Here are my reasoning steps:
Hm.
[BEGIN FINAL RESPONSE]
<tool_calls>[{"name": "f", "arguments": {"a": "x"}}]</tool_calls>
"""

from inferry.chat.reply_formats.syntax.calls import CallList
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat


class Apriel(TaggedFormat):
    name = "apriel"
    thinking = ThinkingTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]")
    text_closings = ("[END FINAL RESPONSE]",)
    calls = CallList(
        "<tool_calls>~[", JsonCall(last_member=', "id": "$id"'), ", ", "]~</tool_calls>\n"
    )
    end_tokens = ("<|end|>",)
