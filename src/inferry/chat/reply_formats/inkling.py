"""The format of Inkling. Each line here is a message, after <|message_model|>:

<|content_thinking|>Hm.<|end_message|>
<|content_text|>Text<|end_message|>
f<|content_invoke_tool_json|>{"name":"f","args":{"a":"x"}}<|end_message|>
"""

from inferry.chat.messages import Json
from inferry.chat.reply_formats.channels import Channel, ChannelFormat
from inferry.chat.reply_formats.syntax.json_calls import JsonCall

THINKING = "<|content_thinking|>"
TEXT = "<|content_text|>"
CALL = "<|content_invoke_tool_json|>"


class Inkling(ChannelFormat):
    name = "inkling"
    start = "<|message_model|>"
    end = "<|end_message|>"
    header_ends = (THINKING, TEXT, CALL)
    thinking_header = THINKING
    text_header = preamble_header = TEXT
    call_headers = ("$name" + CALL,)
    call = JsonCall(arguments_key="args", compact=True)
    end_tokens = ("<|content_model_end_sampling|>",)

    def channel(self, header: str) -> Channel | None:
        if header.endswith(CALL):
            return Channel("call", header.removesuffix(CALL))
        return Channel("thinking" if header.endswith(THINKING) else "text")

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        return super().thinking_variables(None, "none" if enabled is False else effort)
