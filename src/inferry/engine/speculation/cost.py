"""How long a step takes, learnt from the steps that have run."""

import math

from inferry.backends.base import StepWork

# First guesses, for two ordinary cores.
BYTES_PER_SECOND = 2e10
PRODUCTS_PER_SECOND = 1.5e11
OVERHEAD_SECONDS = 5e-4
# Reading weights and computing overlap in part. At 1 their times would add up, and at infinity only
# the longer would count.
OVERLAP = 3.0
# One step moves the estimate by this share of its error. The machine may have paused during it, so
# no error counts for more than a doubling or a halving.
LEARNING_RATE = 0.15
LARGEST_ERROR = math.log(2)


class StepCost:
    """The seconds that one model's step takes, by the number of its tokens.

    A step reads the weights once and computes each token, so a few tokens cost little more than
    one. How few depends on the processor, the format and the length of the text. Therefore both
    times are fitted to the recent steps.
    """

    def __init__(self, work: StepWork) -> None:
        self._work = work
        self.reading = OVERHEAD_SECONDS + work.bytes_read(1) / BYTES_PER_SECOND  # For one token.
        self.computing = work.products / PRODUCTS_PER_SECOND  # For each token.

    def seconds(self, tokens: int) -> float:
        reading, computing = self._parts(tokens)
        return math.pow(reading + computing, 1 / OVERLAP)

    def observe(self, tokens: int, seconds: float) -> None:
        """Each of the two times takes its share of the blame for a wrong estimate."""
        error = math.log(max(seconds, 1e-9) / self.seconds(tokens))
        correction = LEARNING_RATE * max(-LARGEST_ERROR, min(error, LARGEST_ERROR))
        reading, computing = self._parts(tokens)
        self.reading *= math.exp(correction * reading / (reading + computing))
        self.computing *= math.exp(correction * computing / (reading + computing))

    def scale(self, factor: float) -> None:
        self.reading *= factor
        self.computing *= factor

    def _parts(self, tokens: int) -> tuple[float, float]:
        reading = self.reading * self._work.bytes_read(tokens) / self._work.bytes_read(1)
        return math.pow(reading, OVERLAP), math.pow(self.computing * tokens, OVERLAP)
