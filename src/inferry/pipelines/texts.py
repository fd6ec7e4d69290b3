"""Texts as an encoder's items: whole, cut short, or in overlapping windows."""

import copy
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import tokenizers
from numpy.typing import NDArray

from inferry.backends.encoder import TOKEN_TYPES, TOKENS, Item
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.errors import ContextLengthError, InvalidRequestError
from inferry.core.limits import Limits

Positions = NDArray[np.intp]  # Positions in an encoding.
ADVICE = "set `truncate` in the request, or for the model (--truncate), to cut it short"


class EncodedText:
    """One text or a pair with its special tokens, however long."""

    def __init__(self, encoding: tokenizers.Encoding, has_type_ids: bool, keeps_end: bool) -> None:
        self.encoding = encoding
        self._keeps_end = keeps_end  # Whether a cut takes a text's beginning, and not its end.
        self.whole: Item = {TOKENS: np.array(encoding.ids, np.int32)}
        if has_type_ids:
            self.whole[TOKEN_TYPES] = np.array(encoding.type_ids, np.int32)

    def __len__(self) -> int:
        return len(self.whole[TOKENS])

    @cached_property
    def parts(self) -> tuple[Positions, Positions]:
        """Where the first text's tokens are, and the second's."""
        owners = np.array([-1 if each is None else each for each in self.encoding.sequence_ids])
        return np.flatnonzero(owners == 0), np.flatnonzero(owners == 1)

    def at(self, positions: Positions) -> Item:
        """The item that has only the tokens at these positions."""
        return {name: values[positions] for name, values in self.whole.items()}

    def cut(self, first: int, second: int) -> "EncodedText":
        """A copy with only this many tokens of each text, and all the special tokens.

        Its `encoding` is still that of the whole.
        """
        kept = np.ones(len(self), bool)
        for positions, count in zip(self.parts, (first, second), strict=True):
            in_order_of_keeping = positions[::-1] if self._keeps_end else positions
            kept[in_order_of_keeping[count:]] = False
        shorter = copy.copy(self)
        shorter.whole = self.at(np.flatnonzero(kept))
        new_positions = np.cumsum(kept) - 1
        of_first, of_second = (new_positions[part[kept[part]]] for part in self.parts)
        shorter.parts = (of_first, of_second)
        return shorter

    def truncated_lengths(self, length: int, most_of_second: int | None = None) -> tuple[int, int]:
        """How many tokens each text keeps within `length`, if the longer is cut first."""
        first, second = map(len, self.parts)
        special_tokens = len(self) - first - second
        second = min(second, most_of_second or second)
        room = max(0, length - special_tokens)
        if first + second <= room:
            return first, second
        shorter = min(first, second, room // 2)
        return (shorter, room - shorter) if first <= second else (room - shorter, shorter)

    def windows(
        self, part: int, length: int, overlap: int | None, param: str
    ) -> Iterator[Positions]:
        """Windows of `length` that slide over one of the texts. Each has all the other tokens."""
        positions = self.parts[part]
        if len(self) <= length:
            yield np.arange(len(self))
            return
        room = length - (len(self) - len(positions))
        overlap = min(128, room // 2) if overlap is None else overlap
        if overlap >= room:
            raise InvalidRequestError(
                f"{param} is {overlap}, and must be below a window's room of {room} tokens",
                param=param,
            )
        before = np.arange(positions[0])
        after = np.arange(positions[-1] + 1, len(self))
        for start in range(0, len(positions) - overlap, room - overlap):
            yield np.concatenate([before, positions[start : start + room], after])


class TextPreprocessor:
    """Tokenizes texts into items, and holds them to the model's length and to the limits."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        limits: Limits,
        *,
        has_type_ids: bool,
        truncates: bool,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self._limits = limits
        self._has_type_ids = has_type_ids
        self._truncates = truncates  # Unless a request says otherwise.
        self._keeps_end = tokenizer.config.get("truncation_side") == "left"

    def encode(
        self,
        parts: str | list[str] | tuple[str, str],
        name: str,
        *,
        offsets: bool = False,
        add_special_tokens: bool = True,
    ) -> EncodedText:
        size = len(parts) if isinstance(parts, str) else sum(map(len, parts))
        self._limits.enforce("tokenize_characters", size, name, "characters")
        encoding = self.tokenizer.encode_parts(
            parts, add_special_tokens=add_special_tokens, offsets=offsets
        )
        encoded = EncodedText(encoding, self._has_type_ids, self._keeps_end)
        if not len(encoded):
            raise InvalidRequestError(f"{name} has no tokens", param=name)
        return encoded

    def encode_prompt(self, prompt: str, spans: tuple[range, range], name: str) -> EncodedText:
        """A prompt whose two texts are these ranges of its characters. Quoted tokens stay text."""
        self._limits.enforce("tokenize_characters", len(prompt), name, "characters")
        encoding = self.tokenizer.encode(prompt, add_special_tokens=False, offsets=True)
        encoded = EncodedText(encoding, self._has_type_ids, self._keeps_end)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        first, second = (
            np.flatnonzero((ends > each.start) & (starts < each.stop)) for each in spans
        )
        encoded.parts = (first, second)
        return encoded

    def item(
        self,
        parts: str | tuple[str, str],
        name: str,
        truncate: bool | None,
        *,
        add_special_tokens: bool = True,
    ) -> Item:
        encoded = self.encode(parts, name, add_special_tokens=add_special_tokens)
        if len(encoded) <= self.max_length:
            return encoded.whole
        self.require_truncation(name, len(encoded), truncate)
        return encoded.cut(*encoded.truncated_lengths(self.max_length)).whole

    def item_of_ids(self, tokens: list[int], name: str, truncate: bool | None) -> Item:
        if len(tokens) > self.max_length:  # The last is taken to end the text.
            self.require_truncation(name, len(tokens), truncate)
            tokens = [*tokens[: self.max_length - 1], tokens[-1]]
        ids = np.array(tokens, np.int32)
        item: Item = {TOKENS: ids}
        if self._has_type_ids:
            item[TOKEN_TYPES] = np.zeros_like(ids)
        return item

    def collect(self, windows: Iterator[Positions], name: str) -> list[Positions]:
        """Lists an input's windows, and refuses it as soon as they have too many tokens."""
        kept = []
        for window in windows:
            kept.append(window)
            tokens = len(kept) * len(kept[0])
            self._limits.enforce("input_tokens", tokens, name, "tokens in its windows")
        return kept

    def may_truncate(self, truncate: bool | None) -> bool:
        return self._truncates if truncate is None else truncate

    def require_truncation(self, name: str, tokens: int, truncate: bool | None) -> None:
        """Refuses an input of this many tokens, which is too long, unless it may be cut."""
        if not self.may_truncate(truncate):
            raise self.too_long(name, tokens, ADVICE)

    def too_long(self, name: str, tokens: int, advice: str) -> ContextLengthError:
        return ContextLengthError(
            f"This model's maximum context length is {self.max_length} tokens, and {name} has "
            f"{tokens}; {advice}",
            param=name,
            prompt_tokens=tokens,
            max_prompt_tokens=self.max_length,
        )
