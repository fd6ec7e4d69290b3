"""The ops that an architecture is written in. Its calls are recorded once, and become a plan."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from inferry import _native
from inferry._native import Activation
from inferry.backends.native import panels
from inferry.backends.native.cache_plan import LayerCache
from inferry.backends.native.compiler import Emit, Op, PlanBuilder, Value, number_tensors
from inferry.backends.native.panels import Bytes, Floats
from inferry.backends.native.precision import Precision, Role
from inferry.backends.native.weight_set import Norm, WeightSet
from inferry.backends.native.weights import Layout
from inferry.checkpoints.tensors import Tensors
from inferry.core.cache_layout import CacheGroup

__all__ = ["Activation", "Graph", "Heads", "Norm", "Value"]


class Heads(NamedTuple):
    """The shape of one layer's attention."""

    queries: int
    key_values: int  # Each serves an equal share of the query heads.
    size: int


class Graph:
    """A model's computation, as a list of ops over rows of activations.

    A weight is named by its module in the checkpoint, without `.weight` or `.bias`. It is checked
    as it is named, and read only later. An op that remembers earlier tokens also declares what it
    keeps in the cache.
    """

    def __init__(self, tensors: Tensors, precision: Precision) -> None:
        self.tensors = tensors
        self.weights = WeightSet(tensors, precision)
        self.layer_caches: list[LayerCache] = []
        self.pauses: list[int] = []  # Where a run may stop and go on later, by ops done.
        self._cache_bits = precision.cache_bits
        self._ops: list[Op] = []
        self._inputs: list[Value] = []
        self._rotary_tables: dict[tuple[bytes, float], Value] = {}
        self._attention_caches: dict[Value, LayerCache] = {}  # By the attention's output.

    def input(self, width: int) -> Value:
        """Rows that each run is given. The first input is tensor 1, the next tensor 2."""
        self._inputs.append(Value(width))
        return self._inputs[-1]

    def pause(self) -> None:
        self.pauses.append(len(self._ops))

    # Plain ops. With these, a new architecture runs before anything is fused for it.

    def add(self, left: Value, right: Value) -> Value:
        return self._combine("add", left, right, multiplies=False)

    def multiply(self, left: Value, right: Value) -> Value:
        return self._combine("multiply", left, right, multiplies=True)

    def scale(self, x: Value, factor: float) -> Value:
        return self._activate("scale", x, Activation.NONE, 1.0, factor)

    def activate(self, x: Value, activation: Activation) -> Value:
        return self._activate("activation", x, activation, 1.0, 1.0)

    def soft_cap(self, x: Value, cap: float) -> Value:
        """cap * tanh(x / cap)"""
        return self._activate("soft cap", x, Activation.TANH, 1 / cap, cap)

    def slice(self, x: Value, first: int, width: int) -> Value:
        """So many columns, from `first` on."""
        _require(first + width <= x.width, "a slice must lie within its input")

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.slice("slice", out, builder.tensor(x), first, width)

        return self._record(width, [x], emit)

    def normalize(self, x: Value, norm: Norm, group: int = 1) -> Value:
        """With a `group`, so many of the normalized rows are laid side by side in one."""
        weights = self.weights.norm(norm, x.width)

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.normalize("norm", out, builder.tensor(x), builder.norm(weights), group)

        return self._record(x.width * group, [x], emit)

    def select_outputs(self, x: Value) -> Value:
        """Keeps only the rows whose logits the step wants. No op with a cache may follow."""

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.select("select", out, builder.tensor(x))

        return self._record(x.width, [x], emit)

    # Ops with weights.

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
        """Looks up each token's row, and adds any residual.

        The token -1 - i stands for row i of `supplied`. `ids` picks one of a run's other lists of
        ids to look up, such as positions.
        """
        (table,) = self.weights.matrices({name: count}, (width,), role)

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.embed(
                "embed",
                out,
                builder.matrix(table),
                builder.tensor(supplied),
                builder.tensor(residual),
                ids,
            )

        return self._record(width, [supplied, residual], emit)

    def linear(
        self,
        label: str,
        x: Value,
        modules: Mapping[str, int],
        *,
        norm: Norm | None = None,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        factor: Value | None = None,
        residual: Value | None = None,
        role: Role = "layers",
        kernel: tuple[int, ...] | None = None,
    ) -> Value:
        """activation(norm(x) @ weights + bias) * factor + residual, as one fused op.

        `modules` gives each module's number of outputs, which stand side by side. `kernel` is the
        shape of one output's weights, where they are stored as a convolution's. `label` names the
        op in a profile.
        """
        options = _Product(norm, bias, activation, factor, residual, role, kernel)
        return self._product(label, x, modules, options, gated=False)

    def gated_linear(
        self,
        label: str,
        x: Value,
        gate: str,
        up: str,
        width: int,
        *,
        activation: Activation,
        norm: Norm | None = None,
        bias: bool = False,
    ) -> Value:
        """activation(gate(norm(x))) * up(norm(x)), as in SwiGLU."""
        if self.weights.format_of(gate, "layers") == self.weights.format_of(up, "layers"):
            options = _Product(norm, bias, activation)
            return self._product(label, x, {gate: width, up: width}, options, gated=True)
        # Weights of different formats cannot be interleaved in one matrix.
        factor = self.linear(label, x, {up: width}, norm=norm, bias=bias)
        return self.linear(
            label, x, {gate: width}, norm=norm, bias=bias, activation=activation, factor=factor
        )

    # Ops that mix tokens.

    def rotary_table(self, frequencies: Floats, scale: float) -> Value:
        """Each position's cosines and sines. Layers that ask for the same table share it."""

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.rotary_table("rotary table", out, frequencies, scale)

        key = (frequencies.tobytes(), scale)
        if key not in self._rotary_tables:
            self._rotary_tables[key] = self._record(2 * len(frequencies), [], emit)
        return self._rotary_tables[key]

    def attention(
        self,
        qkv: Value,
        heads: Heads,
        *,
        rotary: Value | None = None,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        keys_from: Value | None = None,
    ) -> Value:
        """Grouped-query attention. A row of `qkv` has the queries, keys and values, in that order.

        Causal attention keeps its keys and values in the cache: all of them, or the last `window`.
        With `keys_from`, which is the output of an earlier attention, it reads that layer's
        instead, and `qkv` has only queries. `scale` is 1/√(head size) by default.
        """
        _require(causal or not (window or keys_from), "windows and shared keys need causality")
        _require(not (keys_from and key_norm), "shared keys were normalized by their own layer")
        _require(not rotary or rotary.width == heads.size, "a rotary table must span a head")
        input_heads = heads.queries if keys_from else heads.queries + 2 * heads.key_values
        _require(qkv.width == input_heads * heads.size, "attention's input must have its heads")
        query_weights = self.weights.norm(query_norm, heads.size) if query_norm else None
        key_weights = self.weights.norm(key_norm, heads.size) if key_norm else None
        cache = self._attention_cache(heads, window, keys_from) if causal else None

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.attention(
                "attention",
                out,
                builder.tensor(qkv),
                builder.tensor(rotary),
                builder.cache_parts[cache] if cache else None,
                cache_bits=self._cache_bits,
                heads=heads.queries,
                kv_heads=heads.key_values,
                head_size=heads.size,
                scale=heads.size**-0.5 if scale is None else scale,
                window=window,
                query_norm=builder.optional_norm(query_weights),
                key_norm=builder.optional_norm(key_weights),
                shares_cache=keys_from is not None,
            )

        output = self._record(heads.queries * heads.size, [qkv, rotary], emit)
        if cache:
            self._attention_caches[output] = cache
        return output

    def convolution(self, x: Value, name: str, taps: int, *, bias: bool = False) -> Value:
        """A causal convolution over the last `taps` positions, for each column alone.

        The earlier of those rows are its recurrent state.
        """
        self.tensors.expect(f"{name}.weight", (x.width, taps), ignoring_ones=True)
        biases = self.weights.vector({f"{name}.bias": x.width}) if bias else None
        width = panels.padded(x.width)
        state = LayerCache(CacheGroup("recurrent"), (taps - 1) * width * np.float32().itemsize)
        self.layer_caches.append(state)

        def emit(builder: PlanBuilder, out: int) -> None:
            by_tap = self.tensors.read(f"{name}.weight", 0, x.width).reshape(x.width, taps).T
            builder.plan.convolution(
                "convolution",
                out,
                builder.tensor(x),
                np.ascontiguousarray(panels.pad(by_tap, taps, width)),
                builder.vector(biases) if biases else np.zeros(width, np.float32),
                builder.cache_parts[state],
            )

        return self._record(x.width, [x], emit)

    def compile(
        self,
        instruction_set: str,
        layout: Layout,
        packed: Bytes,
        cache_parts: Mapping[LayerCache, _native.CachePart] | None = None,
    ) -> _native.Plan:
        """The plan writes the last op's output to tensor 0."""
        numbers = number_tensors(self._ops, self._inputs)
        plan = _native.Plan(instruction_set, max(numbers.values()) + 1)
        builder = PlanBuilder(plan, layout, packed, cache_parts or {}, numbers)
        for op in self._ops:
            op.emit(builder, numbers[op.output])
        return plan

    def _record(self, width: int, inputs: Sequence[Value | None], emit: Emit) -> Value:
        self._ops.append(Op(Value(width), [value for value in inputs if value], emit))
        return self._ops[-1].output

    def _combine(self, label: str, left: Value, right: Value, *, multiplies: bool) -> Value:
        _require(left.width == right.width, f"the inputs of {label} must have one width")

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.combine(
                label, out, builder.tensor(left), builder.tensor(right), multiplies
            )

        return self._record(left.width, [left, right], emit)

    def _activate(
        self, label: str, x: Value, activation: Activation, before: float, after: float
    ) -> Value:
        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.activate(label, out, builder.tensor(x), activation, before, after)

        return self._record(x.width, [x], emit)

    def _product(
        self, label: str, x: Value, modules: Mapping[str, int], options: "_Product", *, gated: bool
    ) -> Value:
        norm = self.weights.norm(options.norm, x.width) if options.norm else None
        row_shape = options.kernel or (x.width,)
        matrices = self.weights.matrices(modules, row_shape, options.role, gated, options.norm)
        biases = None
        if options.bias:
            parts = {f"{name}.bias": rows for name, rows in modules.items()}
            biases = self.weights.vector(parts, gated)

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.linear(
                label,
                out,
                builder.tensor(x),
                [builder.matrix(matrix) for matrix in matrices],
                factor=builder.tensor(options.factor),
                residual=builder.tensor(options.residual),
                norm=builder.optional_norm(norm),
                bias=builder.vector(biases) if biases else None,
                activation=options.activation,
                gated=gated,
            )

        rows = sum(modules.values())
        width = rows // 2 if gated else rows
        return self._record(width, [x, options.factor, options.residual], emit)

    def _attention_cache(
        self, heads: Heads, window: int | None, keys_from: Value | None
    ) -> LayerCache:
        group = CacheGroup("window", window=window) if window else CacheGroup("full")
        size = heads.key_values * _native.head_bytes(heads.size, self._cache_bits)
        if keys_from is None:
            self.layer_caches.append(LayerCache(group, size))
            return self.layer_caches[-1]
        shared = self._attention_caches[keys_from]
        _require(
            (shared.group, shared.size) == (group, size),
            "layers that share keys must have the same window and key-value heads",
        )
        return shared


class _Product(NamedTuple):
    """What is fused with a matrix product. `Graph.linear` describes the fields."""

    norm: Norm | None
    bias: bool
    activation: Activation
    factor: Value | None = None
    residual: Value | None = None
    role: Role = "layers"
    kernel: tuple[int, ...] | None = None


def _require(condition: bool, rule: str) -> None:
    """For a mistake in an architecture's own code, which would otherwise give wrong numbers."""
    if not condition:
        raise ValueError(rule)
