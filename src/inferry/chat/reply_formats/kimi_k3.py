"""The format of Kimi K3: XML, whose brackets are the tokens <|open|>, <|close|> and <|sep|>.

<think>Hm.</think><response>Text</response>
<tools><call tool="f" index="1"><argument key="a" type="string">x</argument></call></tools>
"""

from inferry.chat.messages import Json
from inferry.chat.reply_formats.base import EFFORTS
from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.tag_arguments import TagArguments
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat

END_OF_MESSAGE = "<|close|>message<|sep|>"
ARGUMENTS = TagArguments(
    '<|open|>argument key="$key" type="$type"<|sep|>', "<|close|>argument<|sep|>", gap="~"
)
CALL = NamedCall(
    '<|open|>call tool="$name" index="$index"<|sep|>', ARGUMENTS, "<|close|>call<|sep|>"
)


class KimiK3(TaggedFormat):
    name = "kimi_k3"
    thinking = ThinkingTags("<|open|>think<|sep|>", "<|close|>think<|sep|>")
    text_opening = "<|open|>response<|sep|>"
    text_closings = ("<|close|>response<|sep|>", END_OF_MESSAGE)
    calls = CallList(
        "<|open|>tools<|sep|>", CALL, closing=f"<|close|>tools<|sep|>~{END_OF_MESSAGE}"
    )
    efforts = ("low", "high", "max")

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        variables = super().thinking_variables(enabled, None)
        if effort in EFFORTS:
            variables["thinking_effort"] = self.nearest_effort(effort)
        return variables
