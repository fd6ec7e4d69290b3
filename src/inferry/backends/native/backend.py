"""The native text backend: a traced architecture, its packed weights and its cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from inferry import _native
from inferry.backends.base import Chunk, Logits, StepWork
from inferry.backends.native import architectures, machine, panels
from inferry.backends.native.architectures.idefics3 import Idefics3
from inferry.backends.native.cache_plan import CachePlan
from inferry.backends.native.graph import Graph
from inferry.backends.native.identity import cache_identity
from inferry.backends.native.loading import load_packed
from inferry.backends.native.panels import Bytes, Floats
from inferry.backends.native.precision import PRECISIONS
from inferry.backends.native.tower import NativeTower
from inferry.backends.native.weights import Layout
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensors
from inferry.core.cache_layout import MOST_STEP_TOKENS
from inferry.core.errors import UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import AS_STORED, DEFAULT_QUANT, ModelOptions
from inferry.core.results import Cost
from inferry.system import memory

USUAL_ACTIVATION_BYTES = 32 * 2**20  # The budget gives every worker room for these.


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
    """Runs a decoder on our own kernels. A step is one native call, with the GIL released."""

    device = "cpu"
    processor = None
    drafter = None
    supports_rollback = True
    splits_prompts = True

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits) -> None:
        model = architectures.read_decoder(checkpoint).for_context(options.context)
        decoder = model.decoder if isinstance(model, Idefics3) else model
        tensors = decoder.open_tensors(checkpoint)
        stored_types = tensors.quantized_types()
        quant = options.quant or (AS_STORED if stored_types else DEFAULT_QUANT)
        self._graph = Graph(tensors, PRECISIONS[quant])
        model.trace(self._graph)
        if isinstance(checkpoint, GgufCheckpoint):
            _refuse_unused(tensors)
        weights = self._graph.weights.all
        self.tower: NativeTower | None = None
        if isinstance(model, Idefics3):
            self.tower = NativeTower(model, tensors, quant)
            weights = weights | self.tower.graph.weights.all
        self._layout = Layout(weights, self._graph.tables)
        self._cache_plan = CachePlan(self._graph.layer_caches)
        self._disk_quota = limits.packed_cache_bytes

        self.architecture = model.model_type
        self.precision = _describe_precision(checkpoint, stored_types, quant)
        self.instruction_set = machine.instruction_set()
        self.vocab_size = decoder.vocab_size
        self.max_context = decoder.max_context
        self.cache_layout = self._cache_plan.layout
        traced = (tensors.fingerprint(), model, quant, self.cache_layout)
        self._cache_identity = partial(cache_identity, checkpoint, options, *traced)
        self.weight_bytes = self._layout.size
        activations = MOST_STEP_TOKENS * self._graph.activation_bytes()
        self.working_bytes = max(0, activations - USUAL_ACTIVATION_BYTES)
        work = self._graph.work
        other_bytes = self.weight_bytes - work.shared_bytes
        self.step_work = StepWork(work.products, work.shared_bytes, work.own_bytes, other_bytes)

    def load(self, pages: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self._pool = _native.Pool(threads)
        packed = load_packed(
            self._layout,
            self._graph.tensors,
            self.precision,
            self._pool,
            self._disk_quota,
            on_progress,
        )
        self._cache_memory = memory.allocate(pages * self.cache_layout.page_bytes)
        self._pages = np.frombuffer(self._cache_memory, np.uint8).reshape(pages, -1)
        cache_parts = self._cache_plan.bind(self._pages)
        self._plan = self._graph.compile(self.instruction_set, self._layout, packed, cache_parts)
        if self.tower:
            self.tower.load(self.instruction_set, self._layout, packed, self._pool)
        memory.trim_heap()

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def cache_memory(self) -> NativeCacheMemory:
        filled_bytes = self._cache_plan.filled_bytes()
        return NativeCacheMemory(self._cache_identity(), self._pages, filled_bytes)

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        sequences = []
        selected_rows: list[int] = []
        supplied: list[Floats] = []
        first_row = 0
        for chunk in chunks:
            tokens = _point_at_embeddings(chunk, supplied) if chunk.embeddings else chunk.tokens
            sequences.append((tokens, chunk.start, chunk.page_tables, chunk.state_ends))
            selected_rows += [first_row + each - chunk.start for each in chunk.logit_positions]
            first_row += len(tokens)
        logits = np.empty((len(selected_rows), panels.padded(self.vocab_size)), np.float32)
        arrays = {0: logits}
        if supplied:
            arrays[1] = np.concatenate(supplied)
        self._plan.run(self._pool, arrays, sequences, selected_rows)
        return logits[:, : self.vocab_size]

    def use_threads(self, threads: int) -> None:
        self._pool.active = threads

    def trim(self) -> None:
        self._plan.trim()
        if self.tower:
            self.tower.plan.trim()
        memory.discard(self._cache_memory)

    def take_profile(self) -> dict[str, Cost]:
        tower = self.tower.plan.take_profile() if self.tower else {}
        costs = self._plan.take_profile() | {f"tower {op}": cost for op, cost in tower.items()}
        return {op: Cost(*cost) for op, cost in costs.items()}


def _refuse_unused(tensors: Tensors) -> None:
    """A GGUF file holds nothing but its model, so a tensor that is left over would be missed."""
    if unused := tensors.unexpected():
        raise UnsupportedModelError(
            f"{tensors.source} has the tensor {unused[0]!r}, which is not supported"
        )


def _describe_precision(checkpoint: Checkpoint, stored_types: list[str], quant: str) -> str:
    """A quantized model goes by the name that its file gives, or else by its commonest type."""
    if not stored_types:
        return quant
    name = stored_types[0]
    if isinstance(checkpoint, GgufCheckpoint):
        name = checkpoint.file_type or name
    return name if quant == AS_STORED else f"{name}, floats {quant}"


def _point_at_embeddings(chunk: Chunk, supplied: list[Floats]) -> list[int]:
    """Adds a chunk's embeddings to the step's. The token -1 - i then stands for row i of those."""
    tokens = chunk.tokens.copy()
    for offset, rows in chunk.embeddings:
        first = -1 - sum(map(len, supplied))
        tokens[offset : offset + len(rows)] = range(first, first - len(rows), -1)
        supplied.append(rows)
    return tokens
