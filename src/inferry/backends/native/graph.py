"""What an architecture is written against. Its calls are recorded once, and become a plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferry import _native
from inferry._native import Activation
from inferry.backends.native.panels import Bytes, Floats
from inferry.backends.native.weights import Layout, Weight
from inferry.checkpoints.tensors import Tensors


class Precision(NamedTuple):
    """Bits a value."""

    layers: int
    vocabulary: int  # The embedding and the output head.
    cache: int


PRECISIONS = {
    "q4": Precision(4, 8, 16),
    "q8": Precision(8, 8, 16),
    "f16": Precision(16, 16, 16),
    "f32": Precision(32, 32, 32),
}


@dataclass(frozen=True, eq=False)
class Value:
    """Rows of activations."""

    width: int


class Norm(NamedTuple):
    """RMS normalization; or, `centred`, layer normalization with a bias."""

    name: str  # The checkpoint's module, without `.weight`.
    epsilon: float
    centred: bool = False


class _NormWeights(NamedTuple):
    gain: Weight
    bias: Weight | None
    epsilon: float


class _Target(NamedTuple):
    """What the recorded ops are added to, once the weights and the cache exist."""

    plan: _native.Plan
    layout: Layout
    packed: Bytes
    cache: Bytes | None
    slots: dict[Value, int]

    def slot(self, value: Value | None) -> int:
        return self.slots[value] if value else -1

    def norm(self, weights: _NormWeights) -> _native.Norm:
        size = weights.gain.parts[0][1]
        gain = self.layout.vector(self.packed, weights.gain)[:size]
        bias = self.layout.vector(self.packed, weights.bias)[:size] if weights.bias else None
        return _native.Norm(gain, weights.epsilon, bias)

    def optional_norm(self, weights: _NormWeights | None) -> _native.Norm | None:
        return self.norm(weights) if weights else None


class _Op(NamedTuple):
    output: Value
    inputs: Sequence[Value]
    add: Callable[[_Target, int], None]


class Graph:
    """Each tensor is checked against the checkpoint as it is named, and read only later."""

    def __init__(self, tensors: Tensors, precision: Precision) -> None:
        self.tensors = tensors
        self.precision = precision
        self.weights: dict[Weight, None] = {}  # An ordered set: a tied head is stored once.
        self.cache_bytes = 0  # Of one block, over all layers.
        self.pauses: list[int] = []  # Where a run may stop and go on later, by ops done.
        self._ops: list[_Op] = []
        self._inputs: list[Value] = []

    def input(self, width: int) -> Value:
        """Rows that each run is given. The first input is tensor 1, the next tensor 2."""
        self._inputs.append(Value(width))
        return self._inputs[-1]

    def pause(self) -> None:
        self.pauses.append(len(self._ops))

    def embed(
        self,
        name: str,
        count: int,
        width: int,
        *,
        supplied: Value | None = None,
        bits: int | None = None,
    ) -> Value:
        """The token -1 - i stands for row i of `supplied`."""
        matrix = self._weight(
            {f"{name}.weight": count}, (width,), bits or self.precision.vocabulary
        )

        def add(t: _Target, out: int) -> None:
            t.plan.embed("embed", out, t.layout.matrix(t.packed, matrix), t.slot(supplied))

        return self._record(width, [], add)

    def normalize(self, x: Value, norm: Norm, group: int = 1) -> Value:
        """Lays every `group` of the normalized rows side by side."""
        weights = self._norm_weights(norm, x.width)

        def add(t: _Target, out: int) -> None:
            t.plan.normalize("norm", out, t.slots[x], t.norm(weights), group)

        return self._record(x.width * group, [x], add)

    def rotary_table(self, frequencies: Floats, scale: float) -> Value:
        return self._record(
            2 * len(frequencies),
            [],
            lambda t, out: t.plan.rotary_table("rotary table", out, frequencies, scale),
        )

    def select_outputs(self, x: Value) -> Value:
        """Keeps only the rows whose logits the step wants."""
        return self._record(x.width, [x], lambda t, out: t.plan.select("select", out, t.slots[x]))

    def linear(
        self,
        label: str,
        x: Value,
        modules: Mapping[str, int],
        *,
        norm: Norm | None = None,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        residual: Value | None = None,
        bits: int | None = None,
        kernel: tuple[int, ...] | None = None,
    ) -> Value:
        """One product for the named modules, each with its number of outputs.

        Their outputs stand side by side; or, with `SILU_GATE`, two give silu(first) * second.
        `kernel` is the shape of one output's weights, where they are stored as a convolution's.
        """
        gated = activation == Activation.SILU_GATE
        normed = self._norm_weights(norm, x.width) if norm else None
        matrix = self._weight(
            {f"{name}.weight": rows for name, rows in modules.items()},
            kernel or (x.width,),
            bits or self.precision.layers,
            gated,
            f"{norm.name}.weight" if norm and not bits else None,  # A head may be the embedding.
        )
        biases = {f"{name}.bias": rows for name, rows in modules.items()}
        offsets = self._weight(biases, gated=gated) if bias else None

        def add(t: _Target, out: int) -> None:
            t.plan.linear(
                label,
                out,
                t.slots[x],
                t.layout.matrix(t.packed, matrix),
                residual=t.slot(residual),
                norm=t.optional_norm(normed),
                bias=t.layout.vector(t.packed, offsets) if offsets else None,
                activation=activation,
            )

        width = sum(modules.values()) // (2 if gated else 1)
        return self._record(width, [x, residual], add)

    def attention(
        self,
        qkv: Value,
        rotary: Value | None,
        *,
        heads: int,
        kv_heads: int,
        head_size: int,
        causal: bool = True,
        window: int | None = None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Value:
        """Only causal attention keeps its keys and values in the cache."""
        queries, keys = (
            self._norm_weights(norm, head_size) if norm else None for norm in (query_norm, key_norm)
        )
        offset = self.cache_bytes
        self.cache_bytes += causal * kv_heads * _native.head_bytes(head_size, self.precision.cache)

        def add(t: _Target, out: int) -> None:
            t.plan.attention(
                "attention",
                out,
                t.slots[qkv],
                t.slot(rotary),
                t.cache if causal else None,
                cache_offset=offset,
                cache_bits=self.precision.cache,
                heads=heads,
                kv_heads=kv_heads,
                head_size=head_size,
                scale=head_size**-0.5,
                window=window,
                query_norm=t.optional_norm(queries),
                key_norm=t.optional_norm(keys),
            )

        return self._record(heads * head_size, [qkv, rotary], add)

    def compile(
        self, instruction_set: str, layout: Layout, packed: Bytes, cache: Bytes | None = None
    ) -> _native.Plan:
        """The last op writes tensor 0. The others reuse a tensor once its value is dead."""
        last_reader = {value: op for op in self._ops for value in op.inputs}
        slots = {value: slot for slot, value in enumerate([self._ops[-1].output, *self._inputs])}
        free: list[int] = []
        count = len(slots)
        for op in self._ops[:-1]:
            if not free:
                free.append(count)
                count += 1
            slots[op.output] = free.pop()
            dead = (value for value in op.inputs if last_reader[value] is op)
            free += {slots[value] for value in dead if value not in self._inputs}
        target = _Target(_native.Plan(instruction_set, count), layout, packed, cache, slots)
        for op in self._ops:
            op.add(target, slots[op.output])
        return target.plan

    def _record(
        self, width: int, inputs: Sequence[Value | None], add: Callable[[_Target, int], None]
    ) -> Value:
        self._ops.append(_Op(Value(width), [value for value in inputs if value], add))
        return self._ops[-1].output

    def _norm_weights(self, norm: Norm, size: int) -> _NormWeights:
        gain = self._weight({f"{norm.name}.weight": size})
        bias = self._weight({f"{norm.name}.bias": size}) if norm.centred else None
        return _NormWeights(gain, bias, norm.epsilon)

    def _weight(
        self,
        parts: Mapping[str, int],
        row_shape: tuple[int, ...] = (),
        bits: int = 32,
        gated: bool = False,
        input_gain: str | None = None,
    ) -> Weight:
        for name, rows in parts.items():
            self.tensors.expect(name, (rows, *row_shape))
        columns = math.prod(row_shape) if row_shape else None
        weight = Weight(tuple(parts.items()), columns, bits, gated, input_gain)
        self.weights[weight] = None
        return weight
