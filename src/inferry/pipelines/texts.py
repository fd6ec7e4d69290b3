"""Texts as an encoder's items: whole, cut short, or in overlapping windows."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import tokenizers
from numpy.typing import NDArray

from inferry.backends.encoder import TOKEN_TYPES, TOKENS, Item
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.errors import ContextLengthError, InvalidRequestError
from inferry.core.limits import Limits

Places = NDArray[np.intp]  # Positions in an encoding.
ADVICE = "set `truncate` in the request, or for the model (--truncate), to cut it short"


class Encoded:
    """One text or a pair with its special tokens, however long."""

    def __init__(self, encoding: tokenizers.Encoding, typed: bool, keeps_end: bool) -> None:
        self.encoding, self._keeps_end = encoding, keeps_end
        self.whole: Item = {TOKENS: np.array(encoding.ids, np.int32)}
        if typed:
            self.whole[TOKEN_TYPES] = np.array(encoding.type_ids, np.int32)

    def __len__(self) -> int:
        return len(self.encoding)

    @cached_property
    def parts(self) -> tuple[Places, Places]:
        """Where the first text's tokens are, and the second's."""
        owners = np.array([-1 if each is None else each for each in self.encoding.sequence_ids])
        return np.flatnonzero(owners == 0), np.flatnonzero(owners == 1)

    def at(self, places: Places) -> Item:
        return {name: values[places] for name, values in self.whole.items()}

    def cut(self, first: int, second: int) -> Item:
        """With only this many tokens of each text."""
        kept = np.ones(len(self), bool)
        for places, count in zip(self.parts, (first, second), strict=True):
            kept[(places[::-1] if self._keeps_end else places)[count:]] = False
        return self.at(np.flatnonzero(kept))

    def shares(self, length: int) -> tuple[int, int]:
        """How many tokens each text keeps within `length`, if the longer is cut first."""
        first, second = map(len, self.parts)
        room = max(0, length - (len(self) - first - second))
        shorter = min(first, second, room // 2)
        return (shorter, room - shorter) if first <= second else (room - shorter, shorter)

    def windows(self, part: int, length: int, overlap: int | None, param: str) -> Iterator[Places]:
        """Slides over one of the texts, and keeps all the rest."""
        places = self.parts[part]
        if len(self) <= length:
            yield np.arange(len(self))
            return
        room = length - (len(self) - len(places))
        overlap = min(128, room // 2) if overlap is None else overlap
        if overlap >= room:
            raise InvalidRequestError(
                f"{param} is {overlap}, and must be below a window's room of {room} tokens",
                param=param,
            )
        before, after = np.arange(places[0]), np.arange(places[-1] + 1, len(self))
        for start in range(0, len(places) - overlap, room - overlap):
            yield np.concatenate([before, places[start : start + room], after])


class Texts:
    def __init__(
        self, tokenizer: Tokenizer, max_length: int, limits: Limits, *, typed: bool, truncates: bool
    ) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self._limits, self._typed, self._truncates = limits, typed, truncates
        self._keeps_end = tokenizer.config.get("truncation_side") == "left"

    def encode(
        self, parts: str | list[str] | tuple[str, str], name: str, *, offsets: bool = False
    ) -> Encoded:
        size = len(parts) if isinstance(parts, str) else sum(map(len, parts))
        self._limits.enforce("tokenize_characters", size, name, "characters")
        encoding = self.tokenizer.encode_parts(parts, add_special_tokens=True, offsets=offsets)
        encoded = Encoded(encoding, self._typed, self._keeps_end)
        if not len(encoded):
            raise InvalidRequestError(f"{name} has no tokens", param=name)
        return encoded

    def item(self, parts: str | tuple[str, str], name: str, truncate: bool | None) -> Item:
        encoded = self.encode(parts, name)
        if len(encoded) <= self.max_length:
            return encoded.whole
        self.allow_cut(name, len(encoded), truncate)
        return encoded.cut(*encoded.shares(self.max_length))

    def item_of_ids(self, tokens: list[int], name: str, truncate: bool | None) -> Item:
        if len(tokens) > self.max_length:  # The last is taken to end the text.
            self.allow_cut(name, len(tokens), truncate)
            tokens = [*tokens[: self.max_length - 1], tokens[-1]]
        ids = np.array(tokens, np.int32)
        return {TOKENS: ids} | ({TOKEN_TYPES: np.zeros_like(ids)} if self._typed else {})

    def collect(self, windows: Iterator[Places], name: str) -> list[Places]:
        """Refuses an input as soon as its windows have too many tokens."""
        kept = []
        for window in windows:
            kept.append(window)
            tokens = len(kept) * len(kept[0])
            self._limits.enforce("input_tokens", tokens, name, "tokens in its windows")
        return kept

    def may_cut(self, truncate: bool | None) -> bool:
        return self._truncates if truncate is None else truncate

    def allow_cut(self, name: str, tokens: int, truncate: bool | None) -> None:
        if not self.may_cut(truncate):
            raise self.too_long(name, tokens, ADVICE)

    def too_long(self, name: str, tokens: int, advice: str) -> ContextLengthError:
        return ContextLengthError(
            f"This model's maximum context length is {self.max_length} tokens, and {name} has "
            f"{tokens}; {advice}",
            param=name,
        )
