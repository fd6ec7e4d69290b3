"""The format of FireFunction v2, which vLLM's template also asks of Phi-4 mini:

functools[{"name": "f", "arguments": {"a": "x"}}]
"""

from inferry.chat.reply_formats.syntax.calls import CallList
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.tagged import TaggedFormat


class FireFunction(TaggedFormat):
    name = "firefunction"
    calls = CallList("functools[", JsonCall(), ", ", "]")
