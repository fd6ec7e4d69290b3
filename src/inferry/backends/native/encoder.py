"""The native encoder backend: flat batches, with no padding."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from inferry import _native
from inferry.backends.encoder import ENDS, HIDDEN, LOGITS, STARTS, TOKEN_TYPES, TOKENS, Item
from inferry.backends.native import architectures, machine, panels
from inferry.backends.native.graph import Graph
from inferry.backends.native.loading import load_packed
from inferry.backends.native.precision import PRECISIONS
from inferry.backends.native.weights import Layout
from inferry.backends.signature import model_outputs, token_inputs
from inferry.checkpoints import kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.readers import open_tensors
from inferry.core.errors import UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.results import Cost
from inferry.system import memory

if TYPE_CHECKING:
    from PIL.Image import Image


class NativeEncoder:
    """Runs an encoder on our own kernels.

    A model with a head has two plans over the same weights: with the head, and without.
    """

    device = "cpu"
    working_bytes = 0
    pads = False
    batch_size = 256  # The activations of more would not stay in the processor's caches.

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits) -> None:
        model = architectures.read_encoder(checkpoint)
        self._model = model
        self._head = kinds.head_of(checkpoint)
        self._tensors = open_tensors(checkpoint)
        self._disk_quota = limits.packed_cache_bytes
        self.precision = options.quant or "q16"  # Outliers among the activations defeat 8 bits.
        labels = 2 if self._head == "span" else len(kinds.labels_of(checkpoint))
        self._graphs = {
            head: Graph(self._tensors, PRECISIONS[self.precision]) for head in (None, self._head)
        }
        self._widths = {
            head: model.trace(graph, head, labels).width for head, graph in self._graphs.items()
        }
        self._layout = Layout(self._graphs[None].weights.all | self._graphs[self._head].weights.all)

        self.architecture = model.model_type
        self.instruction_set = machine.instruction_set()
        self.weight_bytes = self._layout.size
        inputs = [TOKENS, TOKEN_TYPES] if model.token_types > 1 else [TOKENS]
        self.inputs = token_inputs(*inputs)
        self.outputs = model_outputs(self._head, labels, model.hidden_size)
        self.max_length: int | None = model.max_length
        self.labels: list[str | int] = []

    def load(self, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self._pool = _native.Pool(threads)
        packed = load_packed(
            self._layout, self._tensors, self.precision, self._pool, self._disk_quota, on_progress
        )
        self._plans = {
            head: graph.compile(self.instruction_set, packed)
            for head, graph in self._graphs.items()
        }
        memory.trim_heap()

    def picture(self, image: "Image") -> Item:
        raise UnsupportedModelError(f"{self.architecture} takes no pictures")

    def run(self, items: Sequence[Item], outputs: Sequence[str]) -> list[Item]:
        head = None if HIDDEN in outputs else self._head
        tokens = [item[TOKENS].tolist() for item in items]
        starts = list(accumulate(map(len, tokens), initial=0))
        positions = np.concatenate([self._model.positions(item[TOKENS]) for item in items])
        types = [0] * starts[-1]
        if TOKEN_TYPES in items[0]:
            types = np.concatenate([item[TOKEN_TYPES] for item in items]).tolist()
        width = self._widths[head]
        output_rows = len(items) if head == "sequence" else starts[-1]
        out = np.empty((output_rows, panels.padded(width)), np.float32)
        self._plans[head].run(
            self._pool,
            {0: out},
            [(ids, 0, (), ()) for ids in tokens],  # Each starts at position 0, and has no cache.
            starts[:-1],
            other_ids=[positions.tolist(), types],
        )
        if head == "sequence":
            return [{LOGITS: row} for row in out[:, :width]]
        by_item = [out[start:end, :width] for start, end in pairwise(starts)]
        if head == "span":
            return [{STARTS: rows[:, 0], ENDS: rows[:, 1]} for rows in by_item]
        return [{LOGITS if head else HIDDEN: rows} for rows in by_item]

    def use_threads(self, threads: int) -> None:
        self._pool.active = threads

    def trim(self) -> None:
        for plan in self._plans.values():
            plan.trim()

    def take_profile(self) -> dict[str, Cost]:
        total: dict[str, Cost] = {}
        for plan in self._plans.values():
            for op, cost in plan.take_profile().items():
                total[op] = total.get(op, Cost()).plus(Cost(*cost))
        return total
