"""The formats in which each kind of weight is packed, for each value of `--quant`."""

from typing import Literal, NamedTuple

from inferry.backends.native.panels import F16, F32, Q4, Q8, WORDS
from inferry.checkpoints.coding import Format
from inferry.core.options import AS_STORED

# What a matrix is for. Each is a field of `Precision`, but for "exact", which is always float32.
Role = Literal["layers", "vocabulary", "keep_precision", "exact"]


class Precision(NamedTuple):
    """How float weights are packed. None keeps them as the checkpoint has them."""

    layers: Format | None
    vocabulary: Format | None  # A decoder's embedding and output head.
    keep_precision: Format  # Small matrices whose errors would show.
    kv: str  # The keys and values in the cache.

    @property
    def cache_bits(self) -> int:
        return CACHE_BITS[self.kv]

    def format_for(self, role: Role) -> Format | None:
        chosen: Format | None = F32 if role == "exact" else getattr(self, role)
        return chosen


CACHE_BITS = {"q8": 8, "q16": 16, "f32": 32}  # For each value of `--kv`.

PRECISIONS = {
    "q4": Precision(Q4, Q8, F16, "q16"),
    "q8": Precision(Q8, Q8, F16, "q16"),
    "q16": Precision(WORDS, F16, F16, "q16"),
    "f16": Precision(F16, F16, F16, "q16"),
    "f32": Precision(F32, F32, F32, "f32"),
    AS_STORED: Precision(None, None, F16, "q16"),
}
