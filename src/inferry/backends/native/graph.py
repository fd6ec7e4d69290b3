"""What an architecture is written against. Its calls are recorded once, and become a plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferry import _native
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


class RmsNorm(NamedTuple):
    name: str  # The checkpoint's module, without `.weight`.
    epsilon: float


class _Target(NamedTuple):
    """What the recorded ops are added to, once the weights and the cache exist."""

    plan: _native.Plan
    layout: Layout
    packed: Bytes
    cache: Bytes
    slots: dict[Value, int]

    def norm(self, weight: Weight | None, norm: RmsNorm | None) -> _native.Norm | None:
        if weight is None or norm is None:
            return None
        values = self.layout.vector(self.packed, weight)[: weight.parts[0][1]]
        return _native.Norm(values, norm.epsilon)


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
        self._ops: list[_Op] = []

    def embed(self, name: str, vocab_size: int, width: int) -> Value:
        matrix = self._weight({f"{name}.weight": vocab_size}, width, self.precision.vocabulary)
        return self._record(
            width, [], lambda t, out: t.plan.embed("embed", out, t.layout.matrix(t.packed, matrix))
        )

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
        norm: RmsNorm | None = None,
        bias: bool = False,
        gated: bool = False,
        residual: Value | None = None,
        head: bool = False,
    ) -> Value:
        """One product for the named modules, each with its number of outputs.

        Their outputs stand side by side; or, when `gated`, two give silu(first) * second.
        """
        gain = self._norm_weight(norm, x.width)
        matrix = self._weight(
            {f"{name}.weight": rows for name, rows in modules.items()},
            x.width,
            self.precision.vocabulary if head else self.precision.layers,
            gated,
            gain.parts[0][0] if gain and not head else None,
        )
        biases = {f"{name}.bias": rows for name, rows in modules.items()}
        offsets = self._weight(biases, gated=gated) if bias else None

        def add(t: _Target, out: int) -> None:
            t.plan.linear(
                label,
                out,
                t.slots[x],
                t.layout.matrix(t.packed, matrix),
                residual=t.slots[residual] if residual else -1,
                norm=t.norm(gain, norm),
                bias=t.layout.vector(t.packed, offsets) if offsets else None,
                activation=_native.Activation.SILU_GATE if gated else _native.Activation.NONE,
            )

        width = sum(modules.values()) // (2 if gated else 1)
        return self._record(width, [x, residual] if residual else [x], add)

    def attention(
        self,
        qkv: Value,
        rotary: Value,
        *,
        heads: int,
        kv_heads: int,
        head_size: int,
        window: int | None = None,
        query_norm: RmsNorm | None = None,
        key_norm: RmsNorm | None = None,
    ) -> Value:
        query_gain = self._norm_weight(query_norm, head_size)
        key_gain = self._norm_weight(key_norm, head_size)
        offset = self.cache_bytes
        self.cache_bytes += kv_heads * _native.head_bytes(head_size, self.precision.cache)

        def add(t: _Target, out: int) -> None:
            t.plan.attention(
                "attention",
                out,
                t.slots[qkv],
                t.slots[rotary],
                t.cache,
                cache_offset=offset,
                cache_bits=self.precision.cache,
                heads=heads,
                kv_heads=kv_heads,
                head_size=head_size,
                scale=head_size**-0.5,
                window=window,
                query_norm=t.norm(query_gain, query_norm),
                key_norm=t.norm(key_gain, key_norm),
            )

        return self._record(heads * head_size, [qkv, rotary], add)

    def compile(
        self, instruction_set: str, layout: Layout, packed: Bytes, cache: Bytes
    ) -> _native.Plan:
        """The last op writes tensor 0. The others reuse a tensor once its value is dead."""
        last_reader = {value: op for op in self._ops for value in op.inputs}
        slots: dict[Value, int] = {self._ops[-1].output: 0}
        free: list[int] = []
        count = 1
        for op in self._ops[:-1]:
            if not free:
                free.append(count)
                count += 1
            slots[op.output] = free.pop()
            free += {slots[value] for value in op.inputs if last_reader[value] is op}
        target = _Target(_native.Plan(instruction_set, count), layout, packed, cache, slots)
        for op in self._ops:
            op.add(target, slots[op.output])
        return target.plan

    def _record(
        self, width: int, inputs: Sequence[Value], add: Callable[[_Target, int], None]
    ) -> Value:
        self._ops.append(_Op(Value(width), inputs, add))
        return self._ops[-1].output

    def _norm_weight(self, norm: RmsNorm | None, size: int) -> Weight | None:
        return self._weight({f"{norm.name}.weight": size}) if norm else None

    def _weight(
        self,
        parts: Mapping[str, int],
        columns: int | None = None,
        bits: int = 32,
        gated: bool = False,
        input_gain: str | None = None,
    ) -> Weight:
        for name, rows in parts.items():
            self.tensors.expect(name, (rows,) if columns is None else (rows, columns))
        weight = Weight(tuple(parts.items()), columns, bits, gated, input_gain)
        self.weights[weight] = None
        return weight
