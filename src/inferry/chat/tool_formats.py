"""How each family of models spells a tool call."""

import hashlib
import json
from typing import Any, NamedTuple


class ToolFormat(NamedTuple):
    """A call is a JSON object with a name and arguments. What stands around it differs."""

    name: str
    opening: str
    closing: str = ""
    arguments_key: str = "arguments"
    # What stands inside the opening and the closing, and between two calls that share them.
    prefix: str = ""
    suffix: str = ""
    separator: str | None = None  # None where each call has an opening of its own.
    bare: bool = False  # Calls are the whole reply, and the opening may be left out.
    short_ids: bool = False  # The template insists on nine letters and digits.
    one_call_a_message: bool = False

    def call_id(self, source: str) -> str:
        """An id that the template accepts: the same one for the same source."""
        fits = len(source) == 9 and source.isascii() and source.isalnum()
        if fits or not self.short_ids:
            return source
        return hashlib.sha256(source.encode()).hexdigest()[:9]

    def spell(self, calls: list[tuple[str, Any]]) -> str:
        """The text of calls, each given as a name and arguments."""
        bodies = [
            json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
            for name, arguments in calls
        ]
        groups = bodies if self.separator is None else [self.separator.join(bodies)]
        opening = "" if self.bare else self.opening
        return "\n".join(
            opening + self.prefix + each + self.suffix + self.closing for each in groups
        )


HERMES = ToolFormat("hermes", "<tool_call>", "</tool_call>", prefix="\n", suffix="\n")
LLAMA3 = ToolFormat(
    "llama3",
    "<|python_tag|>",
    arguments_key="parameters",
    separator="; ",
    bare=True,
    one_call_a_message=True,
)
MISTRAL = ToolFormat(
    "mistral", "[TOOL_CALLS]", prefix="[", suffix="]", separator=", ", short_ids=True
)
FORMATS = {each.name: each for each in (HERMES, LLAMA3, MISTRAL)}


def choose(name: str, template: str) -> ToolFormat:
    """The named format; for `auto`, the one that the chat template writes."""
    if name != "auto":
        return FORMATS[name]
    if HERMES.opening in template:
        return HERMES
    if MISTRAL.opening in template:
        return MISTRAL
    return LLAMA3 if "<|start_header_id|>" in template and "ipython" in template else HERMES
