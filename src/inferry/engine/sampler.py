"""From a row of logits to a token. The order is transformers': penalties, temperature, top-k,
top-p, min-p."""

import hashlib
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from inferry import _native
from inferry.backends.base import Logits
from inferry.core.errors import InferryError
from inferry.core.sampling import Sampling

Tokens = NDArray[np.intp]
Mask = NDArray[np.bool_]  # True where a token is allowed.

GREEDY_BELOW = 1e-5


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so that no batch can change a sample."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def require_finite(logits: Logits) -> None:
    if not np.isfinite(logits.sum()):
        raise InferryError("the model gave logits that are not finite; its weights may be damaged")


def log_softmax(row: Logits) -> Logits:
    shifted = row - row.max()
    logprobs: Logits = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def likeliest(row: Logits, count: int) -> Tokens:
    """The best `count` tokens, best first. Of two that tie, the lower id comes first."""
    if count == 0:
        return np.empty(0, np.intp)
    rest = max(0, len(row) - count)
    tokens = np.flatnonzero(row >= np.partition(row, rest)[rest])
    return tokens[np.argsort(-row[tokens], kind="stable")][:count]


class Sampler:
    """Samples one choice."""

    def __init__(self, sampling: Sampling, seed: int, choice: int) -> None:
        self._sampling = sampling
        self._seed = seed
        self._choice = choice
        self._counts: Counter[int] = Counter()  # Of the tokens that it has sampled.
        bias = sampling.logit_bias or {}
        self._biased = np.fromiter(bias, np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)

    @property
    def is_greedy(self) -> bool:
        return (self._sampling.temperature or 0) < GREEDY_BELOW

    def sample(self, row: Logits, tokens: list[int], mask: Mask | None = None) -> int:
        """`tokens` are all that came before. The row is changed."""
        self._adjust(row, tokens, mask)
        if self.is_greedy:
            token = int(row.argmax())
        else:
            token, _, _ = self._draw(row, len(tokens))
        self.count(token)
        return token

    def guess(self, row: Logits, tokens: list[int], mask: Mask | None) -> tuple[int, float]:
        """What `sample` would give for a draft model's row, with that token's probability.

        It uses the random number that the position will get, so two models that agree on the
        probabilities agree on the token too.
        """
        self._adjust(row, tokens, mask)
        if self.is_greedy:
            token = int(row.argmax())
            return token, 1 / float(np.exp(row - row[token]).sum())
        token, weight, weights = self._draw(row, len(tokens))
        return token, weight / float(weights.sum())

    def count(self, token: int) -> None:
        """For the penalties, which cover a forced token too."""
        self._counts[token] += 1

    def distribution(self, row: Logits) -> tuple[Tokens | None, Logits]:
        """The tokens that may be drawn (None for all), and their weights. The row is changed."""
        sampling = self._sampling
        tokens = None
        top_k = sampling.top_k or 0
        if 0 < top_k < len(row):
            tokens = likeliest(row, top_k)
            row = row[tokens]
        row -= row.max()
        if sampling.temperature != 1:
            row /= np.float32(sampling.temperature or 1)
        weights = np.exp(row, out=row)
        kept = None
        if sampling.top_p is not None and sampling.top_p < 1:
            kept = _nucleus(weights, sampling.top_p)
            kept = kept[weights[kept] >= (sampling.min_p or 0)]
        elif sampling.min_p:
            kept = np.flatnonzero(weights >= sampling.min_p)
        if kept is None:
            return tokens, weights
        return kept if tokens is None else tokens[kept], weights[kept]

    def _adjust(self, row: Logits, tokens: list[int], mask: Mask | None) -> None:
        self._penalize(row, tokens)
        if len(self._biased):
            row[self._biased] += self._bias
        if mask is not None:
            row[~mask] = -np.inf

    def _draw(self, row: Logits, position: int) -> tuple[int, float, Logits]:
        """A token, its weight, and the weights of all that might have been drawn."""
        candidates, weights = self.distribution(row)
        index = _native.draw(weights, uniform(self._seed, self._choice, position))
        token = index if candidates is None else int(candidates[index])
        return token, float(weights[index]), weights

    def _penalize(self, row: Logits, tokens: list[int]) -> None:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty or 1) != 1:
            window = sampling.repetition_context_size
            recent = np.array(tokens if window is None else tokens[max(0, len(tokens) - window) :])
            if len(recent):
                seen = row[recent]
                row[recent] = np.where(seen > 0, seen / penalty, seen * penalty)
        presence, frequency = sampling.presence_penalty or 0, sampling.frequency_penalty or 0
        if presence or frequency:
            counts = np.fromiter(self._counts.values(), np.float32)
            row[np.fromiter(self._counts, np.intp)] -= presence + frequency * counts


def _nucleus(weights: Logits, top_p: float) -> Tokens:
    """The fewest of the heaviest that hold `top_p` of the total."""
    total = float(weights.sum(dtype=np.float64))
    # All that lie below this weigh less than the excluded share together, so they need no sorting.
    heavy = np.flatnonzero(weights >= min(1, total * (1 - top_p) / len(weights)))
    ranked = heavy[np.argsort(-weights[heavy], kind="stable")]
    sums = np.cumsum(weights[ranked], dtype=np.float64)
    return ranked[: np.searchsorted(sums, top_p * total) + 1]
