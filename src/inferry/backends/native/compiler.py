"""From recorded ops to a native plan, once the weights and the cache exist."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inferry import _native
from inferry.backends.native.cache_plan import LayerCache
from inferry.backends.native.panels import Bytes, Floats, padded
from inferry.backends.native.weight_set import NormWeights
from inferry.backends.native.weights import Layout, Weight

NO_TENSOR = -1


@dataclass(frozen=True, eq=False)
class Value:
    """Rows of activations, one for each token."""

    width: int
    is_selected: bool = False  # Whether it has only the rows whose logits the step wants.
    rows_per_token: int = 1  # Within a mixture of experts, one for each that a token chooses.

    @property
    def bytes_per_token(self) -> int:
        return self.rows_per_token * padded(self.width) * 4


class PackedWeights(NamedTuple):
    """A layout with its bytes."""

    layout: Layout
    data: Bytes
    others: "PackedWeights | None" = None  # Where to find a weight that the layout lacks.

    def holder_of(self, weight: Weight) -> "PackedWeights":
        return self if weight in self.layout.offsets or not self.others else self.others


class PlanBuilder(NamedTuple):
    """A plan that is being built, with the native form of everything that its ops refer to."""

    plan: _native.Plan
    weights: PackedWeights
    cache_parts: Mapping[LayerCache, _native.CachePart]
    tensor_numbers: Mapping[Value, int]

    def tensor(self, value: Value | None) -> int:
        return self.tensor_numbers[value] if value else NO_TENSOR

    def matrix(self, weight: Weight) -> _native.Matrix:
        layout, data, _ = self.weights.holder_of(weight)
        return layout.matrix(data, weight)

    def vector(self, weight: Weight) -> Floats:
        layout, data, _ = self.weights.holder_of(weight)
        return layout.vector(data, weight)

    def norm(self, weights: NormWeights) -> _native.Norm:
        gain = np.ones(weights.size, np.float32)
        if weights.gain:
            gain = self.vector(weights.gain)[: weights.size] + weights.norm.gain_offset
        bias = np.zeros(weights.size, np.float32) if weights.norm.centred else None
        if weights.bias:
            bias = self.vector(weights.bias)[: weights.size]
        return _native.Norm(gain, weights.norm.epsilon, bias)

    def optional_norm(self, weights: NormWeights | None) -> _native.Norm | None:
        return self.norm(weights) if weights else None


# Adds an op to a plan, given the number of its output tensor.
Emit = Callable[[PlanBuilder, int], None]


class Op(NamedTuple):
    output: Value
    inputs: Sequence[Value]
    emit: Emit


def number_tensors(ops: Sequence[Op], bound: Sequence[Value]) -> dict[Value, int]:
    """The last op writes tensor 0, and the `bound` follow. The others reuse those of dead values.

    A tensor keeps the memory of the largest value that it has held, so it holds only one size.
    """
    numbers = {value: number for number, value in enumerate([ops[-1].output, *bound])}
    last_reader = {value: op for op in ops for value in op.inputs}
    free_by_size: dict[int, list[int]] = defaultdict(list)
    count = 1 + len(bound)
    for op in ops[:-1]:
        if op.output not in bound:
            free = free_by_size[op.output.bytes_per_token]
            if not free:
                free.append(count)
                count += 1
            numbers[op.output] = free.pop()
        for value in dict.fromkeys(op.inputs):
            if last_reader[value] is op and value not in bound:
                free_by_size[value.bytes_per_token].append(numbers[value])
    return numbers
