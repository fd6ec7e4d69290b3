"""The format of Mistral Nemo. One marker opens a JSON list of calls:

[TOOL_CALLS][{"name": "f", "arguments": {"a": "x"}}]
"""

import hashlib

from inferry.chat import lark
from inferry.chat.reply_formats import json_calls
from inferry.chat.reply_formats.base import ReplyOptions
from inferry.chat.reply_formats.spelling import PastCall
from inferry.chat.reply_formats.tagged import TaggedFormat
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading

ID_LENGTH = 9  # The templates refuse any id but one of this many letters and digits.


class Mistral(TaggedFormat):
    call_opening = "[TOOL_CALLS]"

    def recognizes(self, template_source: str) -> bool:
        return self.call_opening in template_source

    def call_id(self, proposed: str) -> str:
        if len(proposed) == ID_LENGTH and proposed.isascii() and proposed.isalnum():
            return proposed
        return hashlib.sha256(proposed.encode()).hexdigest()[:ID_LENGTH]

    def read_calls(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        yield from stream.skip("[")
        if (yield from json_calls.read(stream)):
            yield from stream.skip("]")
            stream.commit()

    def call_rules(self, options: ReplyOptions, special: lark.SpecialTokens) -> list[str]:
        more = '(", " call)*' if options.several_calls else ""
        return [f'calls: "[" call {more} "]"', *json_calls.rules(options.callable_tools)]

    def spell_calls(self, calls: list[PastCall]) -> str:
        listed = ", ".join(json_calls.spell(call) for call in calls)
        return f"{self.call_opening}[{listed}]"
