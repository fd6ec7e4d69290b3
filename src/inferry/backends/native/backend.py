"""The native text backend: a traced architecture, its packed weights and its cache."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from inferry import _native
from inferry.backends.base import Chunk, Logits
from inferry.backends.native import machine
from inferry.backends.native.compiler import PackedWeights
from inferry.backends.native.drafter_choice import choose_drafter
from inferry.backends.native.graph import Graph
from inferry.backends.native.identity import cache_identity
from inferry.backends.native.loading import load_packed
from inferry.backends.native.opened_model import OpenedModel
from inferry.backends.native.panels import Bytes
from inferry.backends.native.precision import PRECISIONS
from inferry.backends.native.tower_choice import choose_tower
from inferry.backends.native.traced_decoder import TracedDecoder
from inferry.backends.native.weights import Layout
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import CheckpointError, UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.results import Cost
from inferry.system import memory

USUAL_ACTIVATION_BYTES = 32 * 2**20  # The budget gives every worker room for these.

log = logging.getLogger(__name__)


@dataclass
class NativeCacheMemory:
    """A block's pages without their unused ends, where other sequences' keys may still lie."""

    identity: str
    pages: Bytes
    filled_bytes: list[list[int]]  # By group, for each page of a block.

    def of_block(self, group: int, pages: Sequence[int]) -> list[memoryview]:
        sizes = self.filled_bytes[group]
        return [self.pages[page, :size].data for page, size in zip(pages, sizes, strict=True)]


class NativeBackend:
    """Runs a decoder on our own kernels, with its vision tower and its drafter if it has them."""

    device = "cpu"
    processor = None
    supports_rollback = True
    splits_prompts = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: ModelOptions,
        limits: Limits,
        draft: Checkpoint | None = None,
    ) -> None:
        """`draft` is what the option of that name leads to."""
        opened = OpenedModel(checkpoint, options.quant, options.context)
        model = opened.model
        self.drafter = choose_drafter(opened, options, draft)
        self._needs_drafter = draft is not None
        precision = PRECISIONS[opened.quant]
        self.kv = options.kv or precision.kv
        graph = Graph(opened.tensors, precision._replace(kv=self.kv))
        self.tower, self.why_no_tower = choose_tower(opened)
        gives_states = bool(self.drafter and self.drafter.hidden_size)
        deepstack = self.tower.deepstack_count if self.tower else 0
        opened.trace(graph, gives_states=gives_states, deepstack=deepstack)
        opened.refuse_unused_tensors()
        self._layout = Layout(graph.weights.all, graph.tables)
        self._traced = TracedDecoder(graph, opened.decoder.vocab_size)
        self._disk_quota = limits.packed_cache_bytes

        self.architecture = model.model_type
        self.precision = opened.precision
        self.instruction_set = machine.instruction_set()
        self.vocab_size = opened.decoder.vocab_size
        self.max_context = opened.decoder.max_context
        self.cache_layout = self._traced.cache_plan.layout
        facts = (opened.tensors.fingerprint(), model, opened.quant, self.kv, self.cache_layout)
        tower_facts = self.tower and self.tower.facts
        self._cache_identity = partial(cache_identity, checkpoint, options, *facts, tower_facts)
        self.step_work = self._traced.step_work(self._layout.size)
        self.weight_bytes = self._layout.size
        self.working_bytes = max(0, self._traced.activation_bytes - USUAL_ACTIVATION_BYTES)
        for part in (self.tower, self.drafter):
            if part:
                self.weight_bytes += part.weight_bytes
                self.working_bytes += part.working_bytes

    def load(self, pages: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self._pool = _native.Pool(threads)
        weights = load_packed(
            self._layout,
            self._traced.graph.tensors,
            self.precision,
            self._pool,
            self._disk_quota,
            on_progress,
        )
        self._traced.load(weights, pages, self._pool)
        if self.tower:
            self.tower.load(self._pool, self._disk_quota, on_progress)
        self._load_drafter(weights, on_progress)
        memory.trim_heap()

    def _load_drafter(
        self, weights: PackedWeights, on_progress: Callable[[Progress], None]
    ) -> None:
        """Some damage shows only when weights are packed."""
        if not self.drafter:
            return
        try:
            self.drafter.load(weights, self._pool, self._disk_quota, on_progress)
        except (CheckpointError, UnsupportedModelError) as error:
            if self._needs_drafter:
                raise
            log.warning("a prediction head is left out: %s", error)
            self.weight_bytes -= self.drafter.weight_bytes
            self.drafter = None

    def copy_page(self, source: int, target: int) -> None:
        self._traced.copy_page(source, target)

    def cache_memory(self) -> NativeCacheMemory:
        filled_bytes = self._traced.cache_plan.filled_bytes()
        return NativeCacheMemory(self._cache_identity(), self._traced.pages, filled_bytes)

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        return self._traced.forward(chunks)

    def use_threads(self, threads: int) -> None:
        self._pool.active = threads

    def trim(self) -> None:
        self._traced.trim()
        if self.tower:
            self.tower.trim()
        if self.drafter:
            self.drafter.trim()

    def take_profile(self) -> dict[str, Cost]:
        costs = self._traced.take_profile()
        if self.tower:
            costs |= {f"tower {op}": cost for op, cost in self.tower.take_profile().items()}
        if self.drafter:
            costs |= {f"draft {op}": cost for op, cost in self.drafter.take_profile().items()}
        return costs
