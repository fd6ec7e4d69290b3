"""How often a draft model's guesses have been right."""

from dataclasses import dataclass

HOPED_HIT_RATE = 0.7  # What a small model of the same family usually reaches.
BINS = 8  # Of confidence.


@dataclass
class _Tally:
    """Outcomes, of which the older count for less."""

    hits: float = 0.0
    count: float = 0.0

    def rate(self, prior: float, prior_count: float) -> float:
        return (self.hits + prior * prior_count) / (self.count + prior_count)

    def fade(self, factor: float) -> None:
        self.hits *= factor
        self.count *= factor


class HitRates:
    """The share of guesses that were right: overall, and by the model's own confidence.

    Outcomes fade with every step, even one that has no draft. So a model that was given up is
    tried again now and then, which costs one that never agrees about 2% of the speed.
    """

    def __init__(self) -> None:
        self._overall = _Tally()
        self._by_confidence = [_Tally() for _ in range(BINS)]

    @property
    def overall(self) -> float:
        return self._overall.rate(HOPED_HIT_RATE, 2)

    def chance(self, confidence: float) -> float:
        """That a guess with this confidence is right."""
        prior = (0.2 + 0.75 * confidence) * min(1.0, self.overall / HOPED_HIT_RATE)
        return self._bin_of(confidence).rate(prior, 4)

    def record(self, confidence: float, *, right: bool) -> None:
        for tally in (self._overall, self._bin_of(confidence)):
            tally.count += 1
            if right:
                tally.hits += 1

    def fade(self) -> None:
        self._overall.fade(0.99)
        for tally in self._by_confidence:
            tally.fade(0.998)  # Each has fewer outcomes, and what they say changes slowly.

    def _bin_of(self, confidence: float) -> _Tally:
        return self._by_confidence[min(int(confidence * BINS), BINS - 1)]
