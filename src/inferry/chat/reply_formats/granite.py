"""The format of Granite 3:

<think>Hm.</think><response>Text</response>
<|tool_call|>[{"name": "f", "arguments": {"a": "x"}}]
"""

from collections.abc import Sequence

from inferry.chat.reply_formats.base import ReplyOptions
from inferry.chat.reply_formats.syntax.calls import CallList
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.tagged import TaggedFormat
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading


class Granite(TaggedFormat):
    name = "granite"
    calls = CallList("<|tool_call|>~[", JsonCall(), ", ", "]")
    variants = (CallList("<tool_call>~[", JsonCall(), ", ", "]~</tool_call>"),)  # Granite 3.1's.
    invitation = "<|tool_call|> followed by a JSON list"

    def read_text_opening(
        self, stream: ReplyStream, options: ReplyOptions, thought: bool
    ) -> Reading[Sequence[str]]:
        # Without thinking, such tags are XML that the user asked for.
        if not thought or options.constrained:
            return []
        if (yield from stream.accept("<response>")):
            stream.commit()
        elif stream.was_cut_here:
            stream.drop_rest()
        return ["</response>"]
