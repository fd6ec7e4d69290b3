"""The weights that a graph names, each checked against the checkpoint and given its format."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from inferry.backends.native.precision import Precision, Role
from inferry.backends.native.weights import InputGain, Weight
from inferry.checkpoints.coding import Format
from inferry.checkpoints.tensors import Tensors
from inferry.core.errors import UnsupportedModelError


class Norm(NamedTuple):
    """RMS normalization; or, `centred`, layer normalization, which usually has a bias."""

    name: str | None  # The checkpoint's module, without `.weight`; or None, if it has no weight.
    epsilon: float
    centred: bool = False
    gain_offset: float = 0.0  # Added to the stored weight, which some families keep around zero.
    has_bias: bool = True  # Only if it is centred.


class NormWeights(NamedTuple):
    norm: Norm
    size: int
    gain: Weight | None
    bias: Weight | None


class WeightSet:
    """Collects weights in the order of their first use. None is read until it is packed."""

    def __init__(self, tensors: Tensors, precision: Precision) -> None:
        self._tensors = tensors
        self._precision = precision
        self.all: dict[Weight, None] = {}  # An ordered set: a tied head is stored once.

    def norm(self, norm: Norm, size: int) -> NormWeights:
        gain = self.vector({f"{norm.name}.weight": size}) if norm.name else None
        has_bias = norm.centred and norm.has_bias
        bias = self.vector({f"{norm.name}.bias": size}) if has_bias else None
        return NormWeights(norm, size, gain, bias)

    def vector(
        self, parts: Mapping[str, int], gated: bool = False, experts: int | None = None
    ) -> Weight:
        """The named tensors, each with its length, joined into one."""
        for name, rows in parts.items():
            self._tensors.expect(name, _shape_of(experts, rows))
        weight = Weight(tuple(parts.items()), gated=gated, experts=experts)
        self.all[weight] = None
        return weight

    def matrices(
        self,
        modules: Mapping[str, int],
        row_shape: tuple[int, ...],
        role: Role,
        gated: bool = False,
        input_norm: Norm | None = None,
        experts: int | None = None,
    ) -> list[Weight]:
        """The named modules' weights. Neighbours of one format make one matrix."""
        for name, rows in modules.items():
            self._tensors.expect(f"{name}.weight", _shape_of(experts, rows, *row_shape))
        gain = None
        # A head may be tied to an embedding, which has no norm.
        if input_norm and input_norm.name and role == "layers":
            gain = InputGain(f"{input_norm.name}.weight", input_norm.gain_offset)
        matrices = []
        for (form, copied), names in groupby(modules, lambda name: self.format_of(name, role)):
            parts = tuple((f"{name}.weight", modules[name]) for name in names)
            matrices.append(Weight(parts, math.prod(row_shape), form, copied, gated, gain, experts))
        for matrix in matrices[:-1]:
            is_padded = matrix.rows != sum(rows for _, rows in matrix.parts)
            if is_padded:
                raise UnsupportedModelError(
                    f"{', '.join(modules)} have different types, "
                    "and rows that are no multiple of 32"
                )
        self.all |= dict.fromkeys(matrices)
        return matrices

    def are_alike(self, first: str, second: str) -> bool:
        """Whether two modules of a layer can make one matrix."""
        return self.format_of(first, "layers") == self.format_of(second, "layers")

    def format_of(self, module: str, role: Role) -> tuple[Format, bool]:
        """With whether its codes are copied. Quantized weights always keep their values."""
        stored = self._tensors.format_of(f"{module}.weight")
        if stored.coding == "codes":
            return stored, True
        return self._precision.format_for(role) or stored, False


def _shape_of(experts: int | None, *shape: int) -> tuple[int, ...]:
    return (experts, *shape) if experts else shape
