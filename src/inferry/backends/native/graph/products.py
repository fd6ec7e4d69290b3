"""The ops that read a matrix."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from inferry._native import Activation
from inferry.backends.native.compiler import PlanBuilder, Value
from inferry.backends.native.graph.plain import PlainOps
from inferry.backends.native.precision import Precision, Role
from inferry.backends.native.weight_set import Norm
from inferry.backends.native.weights import Weight
from inferry.checkpoints.tensors import Rotation, Tensors
from inferry.core.errors import UnsupportedModelError


class _Product(NamedTuple):
    """What is fused with a matrix product. `Graph.linear` describes the fields."""

    norm: Norm | None
    bias: bool
    activation: Activation
    factor: Value | None = None
    residual: Value | None = None
    role: Role = "layers"
    kernel: tuple[int, ...] | None = None


class ProductOps(PlainOps):
    """Embeddings and matrix products."""

    def __init__(self, tensors: Tensors, precision: Precision) -> None:
        super().__init__(tensors, precision)
        self._looked_up: set[Weight] = set()
        self._multiplied: set[Weight] = set()

    @property
    def tables(self) -> set[Weight]:
        """The weights whose rows are only looked up. A tied embedding is not among them."""
        return self._looked_up - self._multiplied

    def embed(
        self,
        name: str,
        count: int,
        width: int,
        *,
        has_gaps: bool = False,
        residual: Value | None = None,
        ids: int = -1,
        role: Role = "vocabulary",
    ) -> Value:
        """Looks up each token's row, and adds any residual.

        With `has_gaps`, a negative token gets zeros, for `add_supplied` to fill. `ids` picks one of
        a run's other lists of ids to look up, such as positions.
        """
        (table,) = self.weights.matrices({name: count}, (width,), role)
        self._looked_up.add(table)

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.embed(
                "embed",
                out,
                builder.matrix(table),
                has_gaps,
                builder.tensor(residual),
                ids,
            )

        rows = self._record(width, [residual], emit)
        rotation = self.tensors.rotation_of(f"{name}.weight")
        return self._rotate(rows, rotation, inverse=True) if rotation else rows

    def add_supplied(self, x: Value, part: int = 0) -> Value:
        """Adds what a vision tower gave: the token -1 - i stands for row i of the graph's input.

        Such a row has several parts side by side, each as wide as `x`.
        """
        supplied = self._once("supplied", lambda: self.input(x.width))

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.add_supplied(
                "embed", out, builder.tensor(x), builder.tensor(supplied), part
            )

        return self._record(x.width, [x, supplied], emit)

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
        if self.weights.are_alike(gate, up):
            options = _Product(norm, bias, activation)
            return self._product(label, x, {gate: width, up: width}, options, gated=True)
        # Weights of different formats cannot be interleaved in one matrix.
        factor = self.linear(label, x, {up: width}, norm=norm, bias=bias)
        return self.linear(
            label, x, {gate: width}, norm=norm, bias=bias, activation=activation, factor=factor
        )

    def _product(
        self, label: str, x: Value, modules: Mapping[str, int], options: _Product, *, gated: bool
    ) -> Value:
        x, input_norm = self._input_for(modules, x, options.norm)
        norm = self.weights.norm(input_norm, x.width) if input_norm else None
        row_shape = options.kernel or (x.width,)
        matrices = self.weights.matrices(modules, row_shape, options.role, gated, input_norm)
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
        self._multiplied.update(matrices)
        self.work.shared_bytes += sum(sum(matrix.sizes) for matrix in matrices)
        if not x.is_selected:
            self.work.products += rows * x.width
        width = rows // 2 if gated else rows
        return self._record(width, [x, options.factor, options.residual], emit)

    def _input_for(
        self, modules: Iterable[str], x: Value, norm: Norm | None
    ) -> tuple[Value, Norm | None]:
        """The input of these matrices, and the norm that is left to fuse with them.

        Matrices that are stored rotated need their input rotated alike, after its norm.
        """
        rotations = {name: self.tensors.rotation_of(f"{name}.weight") for name in modules}
        rotation, *others = rotations.values()
        if any(other != rotation for other in others):
            raise UnsupportedModelError(
                f"{self.tensors.source} rotates {' and '.join(rotations)} differently"
            )
        if rotation is None:
            return x, norm

        def record() -> Value:
            return self._rotate(self.normalize(x, norm) if norm else x, rotation)

        return self._once(("rotated", x, norm, rotation), record), None

    def _rotate(self, x: Value, rotation: Rotation, *, inverse: bool = False) -> Value:
        def emit(builder: PlanBuilder, out: int) -> None:
            signs = np.array(rotation.signs, np.float32)
            builder.plan.hadamard(
                "rotation", out, builder.tensor(x), rotation.block, signs, rotation.order, inverse
            )

        return self._record(x.width, [x], emit)
