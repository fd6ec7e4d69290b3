"""Plain ops. With these, a new architecture runs before anything is fused for it."""

from inferry._native import Activation, Combination
from inferry.backends.native.compiler import PlanBuilder, Value
from inferry.backends.native.graph.recorder import Recorder, require
from inferry.backends.native.weight_set import Norm


class PlainOps(Recorder):
    """The ops that treat each row alone, and have no matrix."""

    def add(self, left: Value, right: Value) -> Value:
        return self._combine("add", left, right, Combination.ADD)

    def multiply(self, left: Value, right: Value) -> Value:
        return self._combine("multiply", left, right, Combination.MULTIPLY)

    def scale_rows(self, x: Value, factors: Value) -> Value:
        """Multiplies each row by its own factor. `factors` has one column."""
        return self._combine("scale", x, factors, Combination.SCALE_ROWS)

    def scale(self, x: Value, factor: float) -> Value:
        return self._activate("scale", x, Activation.NONE, 1.0, factor)

    def scale_by(self, x: Value, name: str) -> Value:
        """Multiplies by the one number that a tensor holds."""
        stored = self.weights.vector({name: 1})

        def emit(builder: PlanBuilder, out: int) -> None:
            factor = float(builder.vector(stored)[0])
            builder.plan.activate("scale", out, builder.tensor(x), Activation.NONE, 1.0, factor)

        return self._record(x.width, [x], emit)

    def soft_cap(self, x: Value, cap: float) -> Value:
        """cap * tanh(x / cap)"""
        return self._activate("soft cap", x, Activation.TANH, 1 / cap, cap)

    def slice(self, x: Value, first: int, width: int) -> Value:
        """So many columns, from `first` on."""
        require(first + width <= x.width, "a slice must lie within its input")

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
        """Keeps only the rows whose logits the step wants. No op that fills a cache may follow."""
        return x if x.is_selected else self._once(("selected", x), lambda: self._select(x))

    def give_states(self, x: Value, norm: Norm) -> Value:
        """Makes a decoder's final states an output, pauses, and selects again among their rows.

        So a run can ask for more states than logits.
        """
        self.output(self.normalize(x, norm))
        self.pause()
        return self._select(x)

    def _select(self, x: Value) -> Value:
        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.select("select", out, builder.tensor(x))

        return self._record(x.width, [x], emit, selects=True)

    def _combine(self, label: str, left: Value, right: Value, combination: Combination) -> Value:
        right_width = 1 if combination == Combination.SCALE_ROWS else left.width
        require(right.width == right_width, f"the inputs of {label} have wrong widths")

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.combine(
                label, out, builder.tensor(left), builder.tensor(right), combination
            )

        return self._record(left.width, [left, right], emit)

    def _activate(
        self, label: str, x: Value, activation: Activation, before: float, after: float
    ) -> Value:
        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.activate(label, out, builder.tensor(x), activation, before, after)

        return self._record(x.width, [x], emit)
