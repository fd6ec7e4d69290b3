"""Keeps the text of a request from being read as the tokens that shape a conversation."""

import bisect
import re
from collections.abc import Collection, Iterable
from typing import Any

from inferry.checkpoints.tokenizer import BARRED_TOKEN, QUOTE_MARK, Quoter, Tokenizer

# How the special tokens that shape turns and images begin.
STRUCTURAL = re.compile(
    r"<[|｜]|\[|</?s>|<[be]os>|<(start|end)_of_|<fake_token|<global-img|<row_|<image"
)


def control_tokens(tokenizer: Tokenizer, template_text: str) -> set[str]:
    """The special tokens that shape a prompt.

    Others, such as the tags of a markup that the model knows, are for anyone to write.
    """
    in_use = template_text + "".join(tokenizer.roles.values())
    special = {
        each for each in tokenizer.special.values() if STRUCTURAL.match(each) or each in in_use
    }
    added = map(tokenizer.piece, tokenizer.markers)
    return special | {each for each in added if BARRED_TOKEN.fullmatch(each)}


def markup_tokens(tokenizer: Tokenizer, template_text: str) -> set[str]:
    """The tokens such as <tool_call> that a template writes, even if they are not special."""
    added = map(tokenizer.piece, tokenizer.markers - tokenizer.special.keys())
    return {each for each in added if each in template_text}


class TextQuoter:
    """Marks some tokens' spellings in a text, so that they are encoded as plain text."""

    def __init__(self, spellings: Collection[str], allowed: Iterable[str] = ()) -> None:
        """`allowed` is markup that keeps its tokens, though it holds some of these."""
        self._spellings = sorted(spellings)
        self._known = set(spellings)
        self._longest = max(map(len, spellings), default=0)
        self._first_letters = {spelling[0] for spelling in spellings}
        self._quote = Quoter(spellings)
        self._allowed = {self._quote(markup): markup for markup in allowed}

    def text(self, text: str) -> str:
        text = self._quote(self._with_end_marked(text))
        for quoted, markup in self._allowed.items():
            text = text.replace(quoted, markup)
        return text

    def json(self, value: Any) -> Any:
        """A copy of a JSON value, with every key and string quoted."""
        if isinstance(value, dict):
            return {self._key(key): self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.json, value))
        return self.text(value) if isinstance(value, str) else value

    def _key(self, key: Any) -> Any:
        """Some templates make a tag of a key."""
        if f"<{key}>" in self._known or f"</{key}>" in self._known:
            return QUOTE_MARK + key
        return self.json(key)

    def _with_end_marked(self, text: str) -> str:
        """Marks the start of a token at the text's end, which whatever follows could complete.

        A template may trim the text first.
        """
        end = len(text.rstrip())
        for at in reversed(range(max(0, end - self._longest + 1), end)):
            if text[at] in self._first_letters:
                start = text[at:end].replace(QUOTE_MARK, "")
                index = bisect.bisect_right(self._spellings, start)
                if index < len(self._spellings) and self._spellings[index].startswith(start):
                    text = text[: at + 1] + QUOTE_MARK + text[at + 1 :]
                    end += len(QUOTE_MARK)
        return text
