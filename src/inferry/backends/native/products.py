"""Packed matrices that are multiplied one at a time, for a model that another library runs."""

from collections.abc import Callable, Mapping

from inferry import _native
from inferry.backends.native import machine
from inferry.backends.native.loading import load_packed
from inferry.backends.native.panels import Floats
from inferry.backends.native.weights import Layout, Weight
from inferry.checkpoints.tensors import Tensors
from inferry.core.events import Progress


class Products:
    """A set of packed matrices. They are the ops of one plan, and share its working memory."""

    def __init__(self, tensors: Tensors, weights: Mapping[str, Weight], label: str) -> None:
        """`label` tells these weights from their source's others, in the disk cache."""
        self._tensors = tensors
        self._label = label
        self._layout = Layout(weights.values())
        self._ops = {name: op for op, name in enumerate(weights)}
        self._plan: _native.Plan | None = None
        self.size = self._layout.size

    def load(
        self, pool: _native.Pool, disk_quota: int, on_progress: Callable[[Progress], None]
    ) -> None:
        layout = self._layout
        plan = _native.Plan(machine.instruction_set(), 2)
        packed = load_packed(layout, self._tensors, self._label, pool, disk_quota, on_progress)
        for weight in layout.offsets:
            plan.linear("product", 0, 1, [layout.matrix(packed.data, weight)])
        self._plan = plan
        self._pool = pool

    def release(self) -> None:
        self._plan = None

    def multiply(self, name: str, rows: Floats, out: Floats) -> None:
        """Both are padded to whole panels."""
        assert self._plan is not None
        op = self._ops[name]
        self._plan.run(self._pool, {0: out, 1: rows}, first_op=op, end_op=op + 1)
