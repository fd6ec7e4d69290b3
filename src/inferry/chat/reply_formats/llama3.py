"""The format of Llama 3.1 to 3.3. The calls are the whole reply, and need no marker:

{"name": "f", "parameters": {"a": "x"}}; {"name": "g", "parameters": {}}
"""

from inferry.chat.reply_formats.base import ReplyOptions
from inferry.chat.reply_formats.syntax.calls import CallList
from inferry.chat.reply_formats.syntax.json_calls import JsonCall
from inferry.chat.reply_formats.syntax.rules import Rules
from inferry.chat.reply_formats.tagged import TaggedFormat
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading

CALL = JsonCall(arguments_key="parameters", unmarked=True)
PYTHON_TAG = "<|python_tag|>"  # The model may put it before its calls.
NO_OBJECT = r"/\s*[^{\s](?s:.*)/"


class Llama3(TaggedFormat):
    name = "llama3"
    calls = CallList("", CALL, "; ")
    variants = (CallList(PYTHON_TAG, CALL, "; "),)
    end_tokens = ("<|eom_id|>",)

    def read_leading_calls(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        if not (yield from stream.sees(["{"])):
            return
        understood = yield from self.calls.read(stream, options.tools_by_name)
        if stream.was_cut_here and not understood:
            rest = "".join(stream.tentative) + stream.unread
            begun = "".join(rest.split()).removeprefix(";")
            heads = [f'{{"name":"{tool.name}"' for tool in options.tools]
            if any(head.startswith(begun) or begun.startswith(head) for head in heads):
                stream.drop_rest()
        stream.give_back()

    def free_text(self) -> str:
        return f"({NO_OBJECT} & {super().free_text()})"

    def calls_after_text(self, lead: str, trail: str, calls: str, rules: Rules) -> list[str]:
        return [f"({rules.markup(PYTHON_TAG)})? {calls}"]
