"""The main model's latest hidden states, from which its prediction head drafts."""

import numpy as np

from inferry.backends.base import Chunk, HiddenStates
from inferry.core.cache_layout import DRAFT_OPENING


class RecentStates:
    """One sequence's final hidden states, for at most its last `DRAFT_OPENING` tokens.

    A token that came from the cache has none.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._rows: dict[int, HiddenStates] = {}  # By position.
        self._last_tokens: dict[int, int] = {}  # Those of the last chunk, likewise.

    def ask_of(self, chunk: Chunk, length: int) -> Chunk:
        """The same chunk, asking for the states that a sequence of this length should keep."""
        self._last_tokens = dict(enumerate(chunk.tokens, chunk.start))
        oldest = length - DRAFT_OPENING
        self._rows = {position: row for position, row in self._rows.items() if position >= oldest}
        positions = range(max(oldest, chunk.start), chunk.start + len(chunk.tokens))
        if not positions:
            return chunk
        rows = np.zeros((len(positions), self._size), np.float32)
        self._rows.update(zip(positions, rows, strict=True))
        return chunk._replace(hidden_out=rows)

    def drop_wrong_draft(self, tokens: list[int]) -> None:
        """Forgets the last chunk's states from where it parts from the sequence's `tokens`."""
        has_parted = False
        for position, token in self._last_tokens.items():
            has_parted = has_parted or position >= len(tokens) or tokens[position] != token
            if has_parted:
                self._rows.pop(position, None)

    def first_with_state_before(self, length: int) -> int:
        """The position from which every token, up to this length, has the state that led to it."""
        position = length
        while position - 1 > 0 and position - 2 in self._rows:
            position -= 1
        return position

    def leading_to(self, start: int, end: int) -> HiddenStates:
        """For each of these positions, the state from which its token was chosen."""
        return np.stack([self._rows[position - 1] for position in range(start, end)])
