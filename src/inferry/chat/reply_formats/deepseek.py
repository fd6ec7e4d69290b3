"""The formats of DeepSeek R1 and V3.1, whose arguments are JSON. An outer tag wraps all calls:

<｜tool▁call▁begin｜>function<｜tool▁sep｜>f
```json
{"a": "x"}
```<｜tool▁call▁end｜>

<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": "x"}<｜tool▁call▁end｜>
"""

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.json_calls import JsonArguments
from inferry.chat.reply_formats.tagged import TaggedFormat

OPENING = "<｜tool▁calls▁begin｜>"
CLOSING = "<｜tool▁calls▁end｜>"
FENCED = NamedCall(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
    JsonArguments(),
    "\n```<｜tool▁call▁end｜>",
)
PLAIN = NamedCall(
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>", JsonArguments(), "<｜tool▁call▁end｜>"
)


class DeepSeekR1(TaggedFormat):
    name = "deepseek_r1"
    calls = CallList(OPENING, FENCED, "\n", CLOSING)
    spells_calls = True  # The templates write calls wrongly after the first, or beside text.


class DeepSeekV31(TaggedFormat):
    name = "deepseek_v3_1"
    calls = CallList(OPENING, PLAIN, "~", CLOSING)
