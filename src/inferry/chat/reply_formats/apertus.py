"""The format of Apertus. The tool's name is a key:

<|tools_prefix|>[{"f": {"a": "x"}}]<|tools_suffix|>
"""

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.json_calls import JsonArguments
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat


class Apertus(TaggedFormat):
    name = "apertus"
    thinking = ThinkingTags("<|inner_prefix|>", "<|inner_suffix|>")
    calls = CallList("<|tools_prefix|>~[", NamedCall('{"$name": ', JsonArguments(), "}"), ", ", "]")
    end_tokens = ("<|tools_suffix|>",)
