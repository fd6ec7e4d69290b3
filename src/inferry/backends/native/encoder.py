"""The native encoder backend: flat batches, with no padding."""

import time
from collections.abc import Callable, Generator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from inferry import _native
from inferry.backends.encoder import HIDDEN, TOKEN_TYPES, TOKENS, Item
from inferry.backends.native import architectures, machine
from inferry.backends.native.encoder_batch import EncoderBatch, TracedEncoder
from inferry.backends.native.graph import Graph
from inferry.backends.native.loading import load_packed
from inferry.backends.native.precision import PRECISIONS
from inferry.backends.native.weights import Layout
from inferry.backends.signature import model_outputs, token_inputs
from inferry.checkpoints import kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.results import Cost
from inferry.system import memory

if TYPE_CHECKING:
    from PIL.Image import Image

USUAL_TOKENS = 512  # `working_bytes` covers a text of so many. A longer one borrows its memory.
STEP_SECONDS = 0.05  # A long text lets others run this often, or after each op that takes longer.


class NativeEncoder:
    """Runs an encoder on our own kernels.

    A model with a head has two graphs over the same weights: with the head, and without.
    """

    device = "cpu"
    pads = False
    batch_size = 256  # The activations of more would not stay in the processor's caches.

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits) -> None:
        model = architectures.read_encoder(checkpoint)
        self._head = kinds.head_of(checkpoint)
        self._tensors = model.open_tensors(checkpoint)
        self._disk_quota = limits.packed_cache_bytes
        self._quant = options.quant or "q16"  # Outliers among the activations defeat 8 bits.
        labels = 2 if self._head == "span" else len(kinds.labels_of(checkpoint))
        self._traced = {
            head: TracedEncoder(model, Graph(self._tensors, PRECISIONS[self._quant]), head, labels)
            for head in dict.fromkeys((None, self._head))
        }
        bare, whole = self._traced[None].graph, self._traced[self._head].graph
        self._layout = Layout(bare.weights.all | whole.weights.all, bare.tables)

        self.precision = self._quant
        if stored_types := self._tensors.quantized_types():
            self.precision = stored_types[0]
        if isinstance(checkpoint, GgufCheckpoint):
            self._refuse_unused_tensors()
            if stored_types and checkpoint.file_type:
                self.precision = checkpoint.file_type
        self.architecture = model.model_type
        self.instruction_set = machine.instruction_set()
        self.weight_bytes = self._layout.size
        self._bytes_per_token = max(each.bytes_per_token for each in self._traced.values())
        self.working_bytes = self._bytes_per_token * USUAL_TOKENS
        inputs = [TOKENS, TOKEN_TYPES] if model.token_types > 1 else [TOKENS]
        self.inputs = token_inputs(*inputs)
        self.outputs = model_outputs(self._head, labels, model.hidden_size)
        self.max_length: int | None = model.max_length
        self.labels: list[str | int] = []

    def _refuse_unused_tensors(self) -> None:
        """A GGUF file holds nothing but its model, apart from a head that was not trained."""
        for name in self._tensors.unexpected():
            if not name.startswith("head."):
                raise UnsupportedModelError(
                    f"{self._tensors.source} has the tensor {name!r}, which is not supported"
                )

    def load(self, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self._pool = _native.Pool(threads)
        packed = load_packed(
            self._layout, self._tensors, self._quant, self._pool, self._disk_quota, on_progress
        )
        self._plans = {}
        self._long_plans = {}  # They keep a long text's activations while other texts run.
        for head, traced in self._traced.items():
            self._plans[head] = traced.graph.compile(self.instruction_set, packed)
            self._long_plans[head] = traced.graph.compile(self.instruction_set, packed)
        memory.trim_heap()

    def picture(self, image: "Image") -> Item:
        raise UnsupportedModelError(f"{self.architecture} takes no pictures")

    def run(self, items: Sequence[Item], outputs: Sequence[str]) -> list[Item]:
        head = None if HIDDEN in outputs else self._head
        for other, plan in self._plans.items():
            if other != head:  # `working_bytes` covers one plan.
                plan.trim()
        batch = EncoderBatch(self._traced[head], self._plans[head], self._pool, items)
        for first, end in pairwise([0, *self._traced[head].graph.pauses]):
            batch.run_ops(first, end)
        return batch.results()

    def borrowed_bytes(self, tokens: int) -> int:
        return tokens * self._bytes_per_token if tokens > USUAL_TOKENS else 0

    def run_in_steps(self, item: Item, outputs: Sequence[str]) -> Generator[None, None, Item]:
        head = None if HIDDEN in outputs else self._head
        batch = EncoderBatch(self._traced[head], self._long_plans[head], self._pool, [item])
        try:
            step_start = time.monotonic()
            for op in range(self._traced[head].op_count):
                batch.run_ops(op, op + 1)
                if time.monotonic() - step_start > STEP_SECONDS:
                    yield
                    step_start = time.monotonic()
        finally:
            self._long_plans[head].trim()
            memory.trim_heap()
        return batch.results()[0]

    def use_threads(self, threads: int) -> None:
        self._pool.active = threads

    def trim(self) -> None:
        for plan in self._plans.values():
            plan.trim()

    def take_profile(self) -> dict[str, Cost]:
        total: dict[str, Cost] = {}
        for plan in (*self._plans.values(), *self._long_plans.values()):
            for op, cost in plan.take_profile().items():
                total[op] = total.get(op, Cost()).plus(Cost(*cost))
        return total
