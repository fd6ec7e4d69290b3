"""The list of ops that a graph's methods add to."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from inferry import _native
from inferry.backends.native.cache_plan import LayerCache
from inferry.backends.native.compiler import (
    Emit,
    Op,
    PackedWeights,
    PlanBuilder,
    Value,
    number_tensors,
)
from inferry.backends.native.precision import Precision
from inferry.backends.native.weight_set import WeightSet
from inferry.checkpoints.tensors import Tensors


@dataclass
class Work:
    """What a graph's ops do for one token."""

    products: int = 0  # For a token of a prompt, whose logits are not wanted.
    shared_bytes: int = 0  # The weights that a step reads once, however many tokens it has.
    own_bytes: int = 0  # What each token reads or writes for itself: its experts, and its state.


class Recorder:
    """The ops that were recorded, with the weights and the caches that they need."""

    def __init__(self, tensors: Tensors, precision: Precision) -> None:
        self.tensors = tensors
        self.weights = WeightSet(tensors, precision)
        self.layer_caches: list[LayerCache] = []
        self.pauses: list[int] = []  # Where a run may stop and go on later, by ops done.
        self.outputs: list[Value] = []  # Beside the last op's.
        self.work = Work()
        self._precision = precision
        self._ops: list[Op] = []
        self._inputs: list[Value] = []
        self._shared: dict[Hashable, Value] = {}

    def input(self, width: int) -> Value:
        """Rows that each run is given. The first input is tensor 1, the next tensor 2."""
        self._inputs.append(Value(width))
        return self._inputs[-1]

    def output(self, value: Value) -> None:
        """Has a value written to an array that each run is given."""
        self.outputs.append(value)

    def tensor_of(self, value: Value) -> int:
        """The number of an input or an output. The outputs follow the inputs."""
        return 1 + self._bound.index(value)

    @property
    def _bound(self) -> list[Value]:
        return [*self._inputs, *self.outputs]

    def pause(self) -> None:
        self.pauses.append(len(self._ops))

    def activation_bytes(self) -> int:
        """What a run holds for each token, apart from the rows that are selected."""
        numbers = number_tensors(self._ops, self._bound)
        sizes = {
            numbers[op.output]: op.output.bytes_per_token
            for op in self._ops
            if not op.output.is_selected
        }
        # A product also has a copy of its input, which is at most as large.
        return sum(sizes.values()) + max(sizes.values(), default=0)

    def compile(
        self,
        instruction_set: str,
        weights: PackedWeights,
        cache_parts: Mapping[LayerCache, _native.CachePart] | None = None,
    ) -> _native.Plan:
        """The plan writes the last op's output to tensor 0."""
        numbers = number_tensors(self._ops, self._bound)
        plan = _native.Plan(instruction_set, max(numbers.values()) + 1)
        builder = PlanBuilder(plan, weights, cache_parts or {}, numbers)
        for op in self._ops:
            op.emit(builder, numbers[op.output])
        return plan

    def _record(
        self,
        width: int,
        inputs: Sequence[Value | None],
        emit: Emit,
        *,
        selects: bool = False,
        rows_per_token: int = 1,
    ) -> Value:
        present = [value for value in inputs if value]
        selections = {value.is_selected for value in present}
        require(
            len(selections) <= 1, "an op's inputs must all have had their rows selected, or none"
        )
        output = Value(width, selects or True in selections, rows_per_token)
        self._ops.append(Op(output, present, emit))
        return output

    def _once(self, key: Hashable, record: Callable[[], Value]) -> Value:
        """Records an op, unless one with the same key has been already."""
        if key not in self._shared:
            self._shared[key] = record()
        return self._shared[key]


def require(condition: bool, rule: str) -> None:
    """For a mistake in an architecture's own code, which would otherwise give wrong numbers."""
    if not condition:
        raise ValueError(rule)
