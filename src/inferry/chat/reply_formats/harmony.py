"""Harmony, the format of gpt-oss. Each line here is a message, after <|start|>assistant:

<|channel|>analysis<|message|>Hm.<|end|>
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "x"}<|call|>
<|channel|>final<|message|>Text<|return|>
"""

import re

from inferry.chat.messages import Json, move_text_to_reasoning
from inferry.chat.reply_formats.channels import Channel, ChannelFormat

RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")


class Harmony(ChannelFormat):
    name = "harmony"
    start = "<|start|>assistant"
    end = "<|end|>"
    header_ends = ("<|message|>",)
    thinking_header = "<|channel|>analysis<|message|>"
    text_header = "<|channel|>final<|message|>"
    preamble_header = "<|channel|>commentary<|message|>"
    call_headers = (
        " to=functions.$name<|channel|>commentary json<|message|>",
        " to=functions.$name<|channel|>commentary <|constrain|>~json<|message|>",
        "<|channel|>commentary to=functions.$name json<|message|>",
        "<|channel|>commentary to=functions.$name <|constrain|>~json<|message|>",
    )
    end_tokens = ("<|call|>", "<|return|>")
    efforts = ("low", "medium", "high")

    def channel(self, header: str) -> Channel | None:
        if recipient := RECIPIENT.search(header):
            return Channel("call", recipient[1])
        if named := CHANNEL.search(header):
            return Channel("thinking" if named[1] == "analysis" else "text")
        return None

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        return super().thinking_variables(None, "low" if enabled is False else effort)

    def prepare_history(self, messages: list[Json]) -> None:
        for message in messages:
            if "tool_calls" in message:  # The templates take only one of the two beside a call.
                move_text_to_reasoning(message)
