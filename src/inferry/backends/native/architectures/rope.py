"""Rotary frequencies, and the ways of stretching them to a longer context."""

import math
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.backends.native.architectures.fields import Positive, Size
from inferry.backends.native.panels import Floats

Base = Annotated[float, msgspec.Meta(gt=1, lt=1e30)]
Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
Divisor = Annotated[float, msgspec.Meta(gt=1e-6)]
Count = Annotated[int, msgspec.Meta(ge=0)]
STOPPED = 1e20  # GGUF stops a frequency with a divisor beyond this.
USUAL_KINDS = ("default", "linear", "llama3", "yarn")


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """A layer's rotary embedding, as `rope_parameters` or the older `rope_scaling` gives it."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: Base | None = None
    partial_rotary_factor: Share | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    llama_4_scaling_beta: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None = None
    # LongRoPE has a divisor for each frequency, in two sets. `attention_factor` applies too.
    short_factor: list[Divisor] = []
    long_factor: list[Divisor] = []
    uses_long_factor: bool = False  # No file has this. It is chosen when a model loads.
    # How many pairs turn with an image token's time, row and column.
    mrope_section: Annotated[list[Count], msgspec.Meta(min_length=3, max_length=4)] | None = None
    # Only GGUF has these. They go with any kind.
    dimension_count: Size | None = None  # In place of `partial_rotary_factor`.
    divisors: list[Divisor] = []  # One for each frequency.
    gain: Positive = 1.0  # A further factor on the sines and cosines.
    # In place of all the above, `rope_parameters` may have a set for each type of layer.
    full_attention: "Rope | None" = None
    sliding_attention: "Rope | None" = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    @property
    def is_by_layer_type(self) -> bool:
        return bool(self.full_attention or self.sliding_attention)

    def width(self, head_size: int) -> int:
        """How many of a head's dimensions the table covers. They are its first ones."""
        if self.kind == "proportional":
            return head_size
        return self.dimension_count or int(head_size * (self.partial_rotary_factor or 1))

    def unsupported_feature(self, head_size: int) -> str | None:
        if self.is_by_layer_type:
            return "rope_parameters for each type of layer"
        width = self.width(head_size)
        if width % 2 or not 0 < width <= head_size:
            return f"rotary embeddings on {width} of a head's {head_size} dimensions"
        lists = [self.divisors] if self.divisors else []
        if self.kind == "longrope":
            lists += [self.short_factor, self.long_factor]
        for factors in lists:
            if 2 * len(factors) != width:
                return f"{len(factors)} rope factors for {width // 2} frequencies"
        return None

    def reach(self, max_positions: int) -> int:
        """The longest context. YaRN is often switched on without raising `max_positions`."""
        trained = self.original_max_position_embeddings or max_positions
        if self.kind == "yarn":
            return max(max_positions, int(trained * (self.factor or 1)))
        if self.kind == "longrope" and not self.uses_long_factor:
            return min(max_positions, math.ceil(trained))
        return max_positions

    def table(self, head_size: int, max_positions: int) -> tuple[Floats, float]:
        """The frequencies, and the factor on their sines and cosines."""
        theta = self.rope_theta
        assert theta, "the architecture gives the default"
        trained = self.original_max_position_embeddings or max_positions
        factor = self.factor or max_positions / trained
        width = self.width(head_size)
        # Rounded to float32 at each step, as in training: late positions magnify the last bit.
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies: Floats = np.float32(1) / periods
        if self.divisors:
            frequencies = _divided(frequencies, self.divisors)

        if self.kind == "longrope":
            divisors = self.long_factor if self.uses_long_factor else self.short_factor
            return _divided(frequencies, divisors), self._long_scale(factor, trained) * self.gain
        if self.kind == "proportional":
            # The pairs span the whole head, and only the fastest of them turn.
            frequencies[int((self.partial_rotary_factor or 1) * width // 2) :] = 0
            return frequencies / np.float32(self.factor or 1), self.gain

        # Each other kind slows a frequency by `factor`, keeps it, or blends the two.
        kept: NDArray[np.floating] | float = 0.0 if self.kind == "linear" else 1.0
        if self.kind == "llama3":
            turns = trained * frequencies / (2 * math.pi)
            kept = _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        elif self.kind == "yarn":
            first, last = self._yarn_band(theta, width, trained)
            kept = 1 - _ramp(np.arange(width / 2), first, last)
        blended = frequencies * kept + frequencies / factor * (1 - kept)
        scale = self._yarn_scale(factor) if self.kind == "yarn" else 1.0
        return blended.astype(np.float32), scale * self.gain

    def axes(self, head_size: int) -> list[int]:
        """For each pair, which of a token's three positions it turns with; or none, if it has one.

        The axes take turns, and time also takes the turns of one that has had its share.
        """
        if not self.mrope_section:
            return []
        pairs = range(self.width(head_size) // 2)
        return [pair % 3 if pair // 3 < self.mrope_section[pair % 3] else 0 for pair in pairs]

    def _yarn_band(self, theta: float, width: int, trained: float) -> tuple[float, float]:
        """The pairs that turn `beta_fast` and `beta_slow` times over the trained context."""

        def pair_that_turns(times: float) -> float:
            return width / 2 * math.log(trained / (2 * math.pi * times), theta)

        first = pair_that_turns(self.beta_fast or 32)
        last = pair_that_turns(self.beta_slow or 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, width - 1)

    def _yarn_scale(self, factor: float) -> float:
        growth = 0.1 * math.log(max(factor, 1))
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _long_scale(self, factor: float, trained: float) -> float:
        if self.attention_factor:
            return self.attention_factor
        if factor <= 1 or trained <= 1:
            return 1.0
        return math.sqrt(1 + math.log(factor, trained))


def _divided(frequencies: Floats, divisors: list[float]) -> Floats:
    """A stopped frequency becomes exactly zero, since arithmetic on tiny floats is slow."""
    slowed = frequencies / np.array(divisors)
    return np.where(np.array(divisors) < STOPPED, slowed, 0).astype(np.float32)


def _ramp(x: NDArray[np.floating], low: float, high: float) -> NDArray[np.floating]:
    """0 up to `low`, 1 from `high` on, and a straight line between them."""
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)
