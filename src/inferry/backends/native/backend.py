"""The native text backend: a traced architecture, its packed weights and its cache."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from inferry import _native
from inferry.backends.base import Chunk, Logits
from inferry.backends.native import architectures, machine, packed_cache, panels
from inferry.backends.native.graph import PRECISIONS, Graph
from inferry.backends.native.panels import Bytes
from inferry.backends.native.weights import Layout
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tensors import Tensors
from inferry.core import memory
from inferry.core.events import Progress

# Blocks lie an odd multiple of this apart. Otherwise one head's pages, a block apart each, would
# all compete for the same few sets of the processor's caches.
BLOCK_STAGGER = 8192


class NativeBackend:
    name = "native"
    block_size = _native.PAGE

    def __init__(self, checkpoint: Checkpoint, quant: str, disk_quota: int) -> None:
        model = architectures.read(checkpoint)
        self._graph = Graph(Tensors(checkpoint), PRECISIONS[quant])
        model.trace(self._graph)
        self._layout = Layout(self._graph.weights)
        self._source, self._quant, self._disk_quota = checkpoint.source, quant, disk_quota

        self.architecture = model.model_type
        self.instruction_set = machine.instruction_set()
        self.reason = (
            f"{model.model_type} has native kernels, and its float weights are packed as {quant}"
        )
        self.vocab_size = model.vocab_size
        self.max_context = model.max_context
        self.block_bytes = (-(-self._graph.cache_bytes // BLOCK_STAGGER) | 1) * BLOCK_STAGGER
        self.weight_bytes = self._layout.size
        self.parameters = sum(weight.rows * (weight.columns or 1) for weight in self._graph.weights)

    def load(self, blocks: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self._pool = _native.Pool(threads)
        packed = packed_cache.load(
            self._source,
            self._quant,
            self.weight_bytes,
            identity=[self._graph.tensors.fingerprint(), list(self._graph.weights)],
            pack=partial(self._pack, on_progress),
            quota=self._disk_quota,
        )
        self._cache = memory.allocate(blocks * self.block_bytes)
        cache = np.frombuffer(self._cache, np.uint8).reshape(blocks, self.block_bytes)
        self._plan = self._graph.compile(self.instruction_set, self._layout, packed, cache)
        memory.trim_heap()

    def _pack(self, on_progress: Callable[[Progress], None]) -> Iterator[Bytes]:
        # The fastest kernels pack, so that forcing another instruction set changes no weight.
        fastest = _native.instruction_sets()[0]
        pack_rows = partial(panels.pack, instruction_set=fastest, pool=self._pool)
        done = 0
        for piece in self._layout.pack(self._graph.tensors, pack_rows):
            yield piece
            done += len(piece)
            on_progress(Progress(f"Packing weights as {self._quant}", done, self.weight_bytes))

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        selected: list[int] = []
        first_row = 0
        for chunk in chunks:
            selected += (first_row + position - chunk.start for position in chunk.outputs)
            first_row += len(chunk.tokens)
        logits = np.empty((len(selected), panels.padded(self.vocab_size)), np.float32)
        tokens, starts, tables, _ = zip(*chunks, strict=True)
        self._plan.run(self._pool, {0: logits}, tokens, starts, tables, selected)
        return logits[:, : self.vocab_size]

    def use_threads(self, threads: int) -> None:
        self._pool.active = threads

    def trim(self) -> None:
        self._plan.trim()
        memory.discard(self._cache)

    def take_profile(self) -> dict[str, float]:
        return self._plan.take_profile()
