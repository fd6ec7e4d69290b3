"""The formats of Mistral's models, from the oldest to the newest:

[TOOL_CALLS][{"name": "f", "arguments": {"a": "x"}}]
[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": "x"}
[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{"a": "x"}
"""

import hashlib

from inferry.chat.reply_formats.syntax.calls import CallList, NamedCall
from inferry.chat.reply_formats.syntax.json_calls import JsonArguments, JsonCall
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat

ID_LENGTH = 9  # The templates refuse any id but one of this many letters and digits.
THINK = ThinkingTags("[THINK]", "[/THINK]")


class Mistral(TaggedFormat):
    """Mistral Nemo and Mistral 7B."""

    name = "mistral"
    thinking = THINK
    calls = CallList("[TOOL_CALLS]~[", JsonCall(last_member=', "id": "$id"'), ", ", "]")

    def call_id(self, proposed: str) -> str:
        return hashlib.sha256(proposed.encode()).hexdigest()[:ID_LENGTH]

    def past_call_id(self, given: str, name: str, place: tuple[int, int]) -> str:
        if len(given) == ID_LENGTH and given.isascii() and given.isalnum():
            return given
        # Some protocols make up new ids for each request, which would void the prefix cache.
        return self.call_id(str(place))


class MistralSmall(Mistral):
    """Mistral Small 3.2."""

    name = "mistral_small"
    calls = CallList.each_after(
        "[TOOL_CALLS]", NamedCall("$name[CALL_ID]$id[ARGS]", JsonArguments())
    )


class Ministral(Mistral):
    """Ministral 3 and Devstral."""

    name = "ministral"
    calls = CallList.each_after("[TOOL_CALLS]", NamedCall("$name[ARGS]", JsonArguments()))
