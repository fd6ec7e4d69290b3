"""Keeps what users write from being read as the tokens that shape a conversation."""

import re
from itertools import pairwise
from typing import Any

from inferry.chat.messages import Json
from inferry.checkpoints.tokenizer import BARRED_TOKEN, QUOTE_MARK, Quoter, Tokenizer

# How the special tokens that shape turns and images begin.
STRUCTURAL = re.compile(
    r"<[|｜]|\[|</?s>|<[be]os>|<(start|end)_of_|<fake_token|<global-img|<row_|<image"
)


class UserQuoter:
    """Marks the structural tokens in a user's text, so that they are encoded as plain text.

    Other special tokens, such as the tags of a markup that the model knows, are for users to write.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self._tokenizer = tokenizer
        in_use = template_source + "".join(tokenizer.roles.values())
        self._quote_special = Quoter(
            spelling
            for spelling in tokenizer.special.values()
            if spelling in in_use or STRUCTURAL.match(spelling)
        )

    def text(self, text: str) -> str:
        text = self._quote_special(text)
        candidates = set(BARRED_TOKEN.findall(text))
        tokens = [each for each in candidates if self._tokenizer.token_id(each) is not None]
        return Quoter(tokens)(text) if tokens else text

    def json(self, value: Any) -> Any:
        """Quotes every key and string of a JSON value."""
        if isinstance(value, dict):
            return {self.json(key): self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.json, value))
        return self.text(value) if isinstance(value, str) else value


def keep_apart(parts: list[Json]) -> None:
    """Marks the end of each text that another follows, so that the two cannot spell a token.

    A template may trim the parts and join them with nothing, so the mark goes before any spaces.
    """
    for part, following in pairwise(parts):
        if "text" in part and "text" in following:
            trimmed = part["text"].rstrip()
            if trimmed:
                part["text"] = trimmed + QUOTE_MARK + part["text"][len(trimmed) :]
