"""Trial runs that show what a model's cache allows, since no architecture declares that."""

from collections.abc import Callable, Sequence

import numpy as np

from inferry.backends.base import BackendState, Chunk, Logits
from inferry.core.errors import CheckpointError, InferryError

Step = list[tuple[int, int, int]]  # For each chunk: its sequence, and the range of its tokens.
# Rounding to bfloat16 can use most of the tolerance, and must not cost a model its cache.
DECODE_SLACK = 3


class Probe:
    """Compares the logits after six tokens, as one chunk gives them and as other steps do."""

    def __init__(
        self, forward: Callable[[Sequence[Chunk]], Logits], vocab_size: int, tolerance: float
    ) -> None:
        self._forward = forward
        self._tolerance = tolerance
        self._tokens = [token % vocab_size for token in range(11, 88, 7)]
        self._expected = self._last_logits([(0, 0, 6)])
        if np.isnan(self._expected).any():
            raise CheckpointError(
                "the model gave values that are not finite; a weight may be damaged, or float16 "
                "too narrow (use --quant f32)"
            )

    def is_causal(self) -> bool:
        """Whether a token's logits are the same whatever follows it.

        Rounding may spoil either of the two trials that show so.
        """
        (row,) = self._forward([Chunk(self._tokens, 0, [5], state=BackendState())])
        return self._is_expected(row) or self._agrees([(0, 0, 5)], [(0, 5, 6)])

    def decodes(self) -> bool:
        """Whether a cache can be continued by one token, after another sequence has run."""
        return self._agrees([(0, 0, 5)], [(1, 0, 9)], [(0, 5, 6)], slack=DECODE_SLACK)

    def splits_prompts(self) -> bool:
        """Whether a cache can be continued by several tokens at once."""
        return self._agrees([(0, 0, 3)], [(0, 3, 6)])

    def batches(self) -> bool:
        """Whether a sequence can decode beside a longer one, and then go on alone."""
        return self._agrees(
            [(0, 0, 3), (1, 0, 9)],
            [(0, 3, 4), (1, 9, 10)],
            [(0, 4, 5), (1, 10, 11)],
            [(0, 5, 6)],
        )

    def _agrees(self, *steps: Step, slack: float = 1) -> bool:
        try:
            return self._is_expected(self._last_logits(*steps), slack)
        except InferryError:
            return False

    def _is_expected(self, logits: Logits, slack: float = 1) -> bool:
        is_possible = self._expected != -np.inf
        expected = self._expected[is_possible]
        error = np.linalg.norm(logits[is_possible] - expected)
        return bool(error <= slack * self._tolerance * np.linalg.norm(expected - expected.mean()))

    def _last_logits(self, *steps: Step) -> Logits:
        states = [BackendState(), BackendState()]
        for step in steps:
            chunks = [
                Chunk(self._tokens[start:end], start, [end - 1], state=states[sequence])
                for sequence, start, end in step
            ]
            rows = self._forward(chunks)
        first: Logits = rows[0]
        return first
