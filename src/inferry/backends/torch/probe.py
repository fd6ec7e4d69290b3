"""Trial runs that show what a model's cache allows, since no architecture declares that."""

from collections.abc import Callable, Sequence

import numpy as np

from inferry.backends.base import BackendState, Chunk, Logits
from inferry.core.errors import InferryError

Step = list[tuple[int, int, int]]  # For each chunk: its sequence, and the range of its tokens.


class Probe:
    """Compares the logits after six tokens, as one chunk gives them and as other steps do."""

    def __init__(
        self, forward: Callable[[Sequence[Chunk]], Logits], vocab_size: int, tolerance: float
    ) -> None:
        self._forward = forward
        self._tolerance = tolerance
        self._tokens = [token % vocab_size for token in range(11, 88, 7)]
        self._expected = self._last_logits([(0, 0, 6)])

    def decodes(self) -> bool:
        """Whether a cache can be continued by one token."""
        return self._agrees([(0, 0, 5)], [(0, 5, 6)])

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

    def _agrees(self, *steps: Step) -> bool:
        try:
            error = np.linalg.norm(self._last_logits(*steps) - self._expected)
        except InferryError:
            return False
        spread = np.linalg.norm(self._expected - self._expected.mean())
        return bool(error / spread < self._tolerance)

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
