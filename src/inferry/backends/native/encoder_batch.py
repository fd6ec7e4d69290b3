"""One batch of texts in an encoder's plan: what goes in, and what comes out."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from inferry import _native
from inferry.backends.encoder import ENDS, HIDDEN, LOGITS, STARTS, TOKEN_TYPES, TOKENS, Item
from inferry.backends.native import panels
from inferry.backends.native.architectures.encoder import Encoder
from inferry.backends.native.architectures.pooled_decoders import PooledDecoder
from inferry.backends.native.graph import Graph
from inferry.checkpoints.kinds import Head

BLOCK_TOKENS = 32
BYTES_PER_OUTPUT = 8 + 1  # The copy and the mask with which a task checks each float.


class TracedEncoder:
    """An encoder's graph, with one head or none. Its last pause is its end."""

    def __init__(
        self, model: Encoder | PooledDecoder, graph: Graph, head: Head | None, labels: int
    ) -> None:
        self.model = model
        self.graph = graph
        self.head = head
        self.trace = model.trace(graph, head, labels)
        graph.pause()
        self.op_count = graph.pauses[-1]
        self.has_row_per_text = head in ("sequence", "verdict")

    @property
    def bytes_per_token(self) -> int:
        """The activations, one layer's keys and values, and the output."""
        size = self.graph.activation_bytes() + self.graph.uncached_block_bytes // BLOCK_TOKENS
        return size + self.trace.output.width * BYTES_PER_OUTPUT


class EncoderBatch:
    """Texts side by side in one flat batch. Its ops must be run in order, in any number of runs."""

    def __init__(
        self, traced: TracedEncoder, plan: _native.Plan, pool: _native.Pool, items: Sequence[Item]
    ) -> None:
        self._traced = traced
        self._plan = plan
        self._pool = pool
        model, graph, trace = traced.model, traced.graph, traced.trace
        texts = [item[TOKENS] for item in items]
        # Each starts at position 0, and has no cache.
        self._sequences = [(tokens.tolist(), 0, (), ()) for tokens in texts]
        starts = list(accumulate(map(len, texts), initial=0))
        self._bounds = list(pairwise(starts))
        self._selected = []
        if traced.has_row_per_text:
            for start, tokens in zip(starts, texts, strict=False):
                self._selected.append(start + model.classified_token(tokens))
        positions = np.concatenate([model.positions(tokens) for tokens in texts]).tolist()
        types = [0] * starts[-1]
        if TOKEN_TYPES in items[0]:
            types = np.concatenate([item[TOKEN_TYPES] for item in items]).tolist()
        self._other_ids = [positions, types]

        rows = len(items) if traced.has_row_per_text else starts[-1]
        self._arrays = {0: np.empty((rows, panels.padded(trace.output.width)), np.float32)}
        if trace.vectors and trace.means:
            width = panels.padded(trace.vectors.width)
            self._vectors = np.empty((starts[-1], width), np.float32)
            self._means = np.empty((len(items), width), np.float32)
            self._arrays[graph.tensor_of(trace.vectors)] = self._vectors
            self._arrays[graph.tensor_of(trace.means)] = self._means

    def run_ops(self, first: int, end: int) -> None:
        """No pause of the graph may lie within them."""
        self._plan.run(
            self._pool,
            self._arrays,
            self._sequences,
            self._selected,
            first_op=first,
            end_op=end,
            other_ids=self._other_ids,
        )
        if self._traced.trace.means and end == self._traced.graph.pauses[0]:
            for mean, (start, stop) in zip(self._means, self._bounds, strict=True):
                mean[:] = self._vectors[start:stop].mean(0, np.float64)

    def results(self) -> list[Item]:
        head = self._traced.head
        out = self._arrays[0][:, : self._traced.trace.output.width]
        if self._traced.has_row_per_text:
            return [{LOGITS: row} for row in out]
        by_item = [out[start:stop] for start, stop in self._bounds]
        if head == "span":
            return [{STARTS: rows[:, 0], ENDS: rows[:, 1]} for rows in by_item]
        return [{LOGITS if head else HIDDEN: rows} for rows in by_item]
