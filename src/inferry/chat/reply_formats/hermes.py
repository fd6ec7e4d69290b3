"""The format of Hermes, Qwen2.5 and Qwen3. Each call has tags of its own:

<tool_call>
{"name": "f", "arguments": {"a": "x"}}
</tool_call>
"""

from inferry.chat import lark
from inferry.chat.reply_formats import json_calls
from inferry.chat.reply_formats.base import ReplyOptions
from inferry.chat.reply_formats.spelling import PastCall
from inferry.chat.reply_formats.tagged import TaggedFormat
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading

OPENING = "<tool_call>"
CLOSING = "</tool_call>"


class Hermes(TaggedFormat):
    call_opening = OPENING
    inner_markers = (CLOSING,)

    def recognizes(self, template_source: str) -> bool:
        return OPENING in template_source

    def read_calls(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        if (yield from json_calls.read(stream)):
            yield from stream.accept(CLOSING)
            yield from stream.skip()
            stream.commit()

    def call_rules(self, options: ReplyOptions, special: lark.SpecialTokens) -> list[str]:
        calls = "calls: closed_call"
        if options.several_calls:
            calls += rf' ("\n" {lark.marker(OPENING, special)} closed_call)*'
        closed_call = rf'closed_call: "\n" call "\n" {lark.marker(CLOSING, special)}'
        return [calls, closed_call, *json_calls.rules(options.callable_tools)]

    def spell_calls(self, calls: list[PastCall]) -> str:
        return "\n".join(f"{OPENING}\n{json_calls.spell(call)}\n{CLOSING}" for call in calls)
