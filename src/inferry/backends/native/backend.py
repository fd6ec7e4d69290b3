"""The native text backend: a traced architecture, its packed weights and its cache."""

from collections.abc import Callable, Sequence

import numpy as np

from inferry import _native
from inferry.backends.base import Abilities, Chunk, Logits
from inferry.backends.native import architectures, machine, panels
from inferry.backends.native.architectures.idefics3 import Idefics3
from inferry.backends.native.graph import PRECISIONS, Graph
from inferry.backends.native.loading import load_packed
from inferry.backends.native.panels import Floats
from inferry.backends.native.tower import NativeTower
from inferry.backends.native.weights import Layout
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.readers import open_tensors
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import AS_STORED, DEFAULT_QUANT, ModelOptions
from inferry.core.results import Cost
from inferry.system import memory

# Blocks lie an odd multiple of this apart. Otherwise one head's pages, a block apart each, would
# all compete for the same few sets of the processor's caches.
BLOCK_STAGGER = 8192


class NativeBackend:
    device = "cpu"
    working_bytes = 0
    abilities = Abilities(pages=True, splits_prompts=True)
    processor = None
    supports_rollback = True
    block_size = _native.PAGE

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits) -> None:
        model = architectures.read(checkpoint, architectures.DECODERS)
        tensors = open_tensors(checkpoint)
        stored = tensors.quantized_types()[:1]
        quant = options.quant or (AS_STORED if stored else DEFAULT_QUANT)
        self.precision = ", floats ".join(stored + [quant] * (quant != AS_STORED))
        self._graph = Graph(tensors, PRECISIONS[quant])
        self.tower: NativeTower | None = None
        decoder = model.decoder if isinstance(model, Idefics3) else model
        if isinstance(model, Idefics3):
            self.tower = NativeTower(model, self._graph.tensors, quant)
            model.trace_decoder(self._graph)
        else:
            model.trace(self._graph)
        self._layout = Layout(
            self._graph.weights | (self.tower.graph.weights if self.tower else {})
        )
        self._disk_quota = limits.packed_cache_bytes

        self.architecture = model.model_type
        self.instruction_set = machine.instruction_set()
        self.vocab_size = decoder.vocab_size
        self.max_context = decoder.max_context
        self.block_bytes = (-(-self._graph.cache_bytes // BLOCK_STAGGER) | 1) * BLOCK_STAGGER
        self.weight_bytes = self._layout.size
        self.parameters = sum(weight.rows * (weight.columns or 1) for weight in self._graph.weights)

    def load(self, blocks: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self._pool = _native.Pool(threads)
        packed = load_packed(
            self._layout,
            self._graph.tensors,
            self.precision,
            self._pool,
            self._disk_quota,
            on_progress,
        )
        self._cache = memory.allocate(blocks * self.block_bytes)
        cache = np.frombuffer(self._cache, np.uint8).reshape(blocks, self.block_bytes)
        self._blocks = cache
        self._plan = self._graph.compile(self.instruction_set, self._layout, packed, cache)
        if self.tower:
            self.tower.load(self.instruction_set, self._layout, packed, self._pool)
        memory.trim_heap()

    def copy_block(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        selected: list[int] = []
        supplied: list[Floats] = []
        tokens = []
        first_row = 0
        for chunk in chunks:
            selected += (first_row + position - chunk.start for position in chunk.outputs)
            first_row += len(chunk.tokens)
            tokens.append(chunk.tokens.copy() if chunk.embeddings else chunk.tokens)
            for offset, rows in chunk.embeddings:
                first = -1 - sum(map(len, supplied))
                tokens[-1][offset : offset + len(rows)] = range(first, first - len(rows), -1)
                supplied.append(rows)
        logits = np.empty((len(selected), panels.padded(self.vocab_size)), np.float32)
        arrays = {0: logits} | ({1: np.concatenate(supplied)} if supplied else {})
        starts, tables = [chunk.start for chunk in chunks], [chunk.blocks for chunk in chunks]
        self._plan.run(self._pool, arrays, tokens, starts, tables, selected)
        return logits[:, : self.vocab_size]

    def use_threads(self, threads: int) -> None:
        self._pool.active = threads

    def trim(self) -> None:
        self._plan.trim()
        if self.tower:
            self.tower.plan.trim()
        memory.discard(self._cache)

    def take_profile(self) -> dict[str, Cost]:
        tower = self.tower.plan.take_profile() if self.tower else {}
        costs = self._plan.take_profile() | {f"tower {op}": cost for op, cost in tower.items()}
        return {op: Cost(*cost) for op, cost in costs.items()}
