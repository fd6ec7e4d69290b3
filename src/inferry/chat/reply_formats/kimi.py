"""The format of Kimi K2. An outer tag wraps all calls, and each call's id holds the tool's name:

<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": "x"}<|tool_call_end|>
"""

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.json_calls import JsonArguments
from inferry.chat.reply_formats.tagged import TaggedFormat

CALL = NamedCall(
    "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
    JsonArguments(),
    "<|tool_call_end|>",
)


class KimiK2(TaggedFormat):
    name = "kimi_k2"
    calls = CallList("<|tool_calls_section_begin|>", CALL, closing="<|tool_calls_section_end|>")

    def past_call_id(self, given: str, name: str, place: tuple[int, int]) -> str:
        return f"functions.{name}:{place[1]}"
