"""What an architecture is written against. Its calls are recorded once, and become a plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from inferry import _native
from inferry._native import Activation
from inferry.backends.native.panels import F16, F32, Q4, Q8, WORDS, Bytes, Floats
from inferry.backends.native.weights import Layout, Weight
from inferry.checkpoints.coding import Format
from inferry.checkpoints.tensors import Tensors
from inferry.core.errors import UnsupportedModelError
from inferry.core.options import AS_STORED

Role = Literal["layers", "vocabulary", "keep_precision", "exact"]


class Precision(NamedTuple):
    """How float weights are packed. None keeps them as the checkpoint has them."""

    layers: Format | None
    vocabulary: Format | None  # A decoder's embedding and output head.
    keep_precision: Format  # Small matrices whose errors would show.
    cache: int  # Bits a value.


PRECISIONS = {
    "q4": Precision(Q4, Q8, F16, 16),
    "q8": Precision(Q8, Q8, F16, 16),
    "q16": Precision(WORDS, F16, F16, 16),
    "f16": Precision(F16, F16, F16, 16),
    "f32": Precision(F32, F32, F32, 32),
    AS_STORED: Precision(None, None, F16, 16),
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
        residual: Value | None = None,
        ids: int = -1,
        role: Role = "vocabulary",
    ) -> Value:
        """The token -1 - i stands for row i of `supplied`. `ids` picks one of a run's other ids."""
        (matrix,) = self._matrices({name: count}, (width,), role)

        def add(t: _Target, out: int) -> None:
            table = t.layout.matrix(t.packed, matrix)
            t.plan.embed("embed", out, table, t.slot(supplied), t.slot(residual), ids)

        return self._record(width, [residual], add)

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
        gated: bool = False,
        factor: Value | None = None,
        residual: Value | None = None,
        role: Role = "layers",
        kernel: tuple[int, ...] | None = None,
    ) -> Value:
        """One product for the named modules, each with its number of outputs.

        Their outputs stand side by side; or, `gated`, two give activation(first) * second.
        `kernel` is the shape of one output's weights, where they are stored as a convolution's.
        """
        if gated and len({self._format(name, role) for name in modules}) > 1:
            gate, up = ({name: rows} for name, rows in modules.items())
            factor = self.linear(label, x, up, norm=norm, bias=bias)
            return self.linear(
                label, x, gate, norm=norm, bias=bias, activation=activation, factor=factor
            )
        normed = self._norm_weights(norm, x.width) if norm else None
        gain = f"{norm.name}.weight" if norm and role == "layers" else None  # A head may be tied.
        matrices = self._matrices(modules, kernel or (x.width,), role, gated, gain)
        biases = {f"{name}.bias": rows for name, rows in modules.items()}
        offsets = self._vector(biases, gated) if bias else None

        def add(t: _Target, out: int) -> None:
            t.plan.linear(
                label,
                out,
                t.slots[x],
                [t.layout.matrix(t.packed, matrix) for matrix in matrices],
                factor=t.slot(factor),
                residual=t.slot(residual),
                norm=t.optional_norm(normed),
                bias=t.layout.vector(t.packed, offsets) if offsets else None,
                activation=activation,
                gated=gated,
            )

        width = sum(modules.values()) // (2 if gated else 1)
        return self._record(width, [x, factor, residual], add)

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
        gain = self._vector({f"{norm.name}.weight": size})
        bias = self._vector({f"{norm.name}.bias": size}) if norm.centred else None
        return _NormWeights(gain, bias, norm.epsilon)

    def _vector(self, parts: Mapping[str, int], gated: bool = False) -> Weight:
        for name, rows in parts.items():
            self.tensors.expect(name, (rows,))
        self.weights[weight := Weight(tuple(parts.items()), gated=gated)] = None
        return weight

    def _format(self, module: str, role: Role) -> tuple[Format, bool]:
        """With whether its codes are copied. Quantized weights always keep their values."""
        stored = self.tensors.format_of(f"{module}.weight")
        if stored.coding == "codes":
            return stored, True
        return F32 if role == "exact" else getattr(self.precision, role) or stored, False

    def _matrices(
        self,
        modules: Mapping[str, int],
        row_shape: tuple[int, ...],
        role: Role,
        gated: bool = False,
        input_gain: str | None = None,
    ) -> list[Weight]:
        """Neighbours of one format make one matrix."""
        for name, rows in modules.items():
            self.tensors.expect(f"{name}.weight", (rows, *row_shape))
        matrices = []
        for (form, copied), names in groupby(modules, lambda name: self._format(name, role)):
            parts = tuple((f"{name}.weight", modules[name]) for name in names)
            matrices.append(Weight(parts, math.prod(row_shape), form, copied, gated, input_gain))
        if any(each.rows != sum(dict(each.parts).values()) for each in matrices[:-1]):
            raise UnsupportedModelError(
                f"{', '.join(modules)} have different types, and rows that are no multiple of 32"
            )
        self.weights |= dict.fromkeys(matrices)
        return matrices
