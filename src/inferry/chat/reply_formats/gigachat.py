"""The formats of GigaChat 3, whose call is a message of its own, and of 3.1:

function call<|role_sep|>
{"name": "f", "arguments": {"a": "x"}}

<|function_call|>{"name": "f", "arguments": {"a": "x"}}
"""

from inferry.chat.reply_formats.syntax.calls import CallList
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.tagged import TaggedFormat

END_OF_MESSAGE = "<|message_sep|>\n\n"


class GigaChat3(TaggedFormat):
    name = "gigachat3"
    text_closings = (END_OF_MESSAGE,)
    calls = CallList.each_after("function call<|role_sep|>\n", JsonCall(tail=END_OF_MESSAGE))


class GigaChat31(GigaChat3):
    name = "gigachat3_1"
    calls = CallList.each_after("<|function_call|>", JsonCall(tail=END_OF_MESSAGE))
