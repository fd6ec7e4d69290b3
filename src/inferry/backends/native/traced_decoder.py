"""A decoder's graph with a cache of its own. The main model has one, and so has its drafter."""

from collections.abc import Mapping, Sequence

import numpy as np

from inferry import _native
from inferry.backends.base import Chunk, Logits, StepWork
from inferry.backends.native import machine, panels
from inferry.backends.native.cache_plan import CachePlan
from inferry.backends.native.compiler import PackedWeights
from inferry.backends.native.graph import Graph, Value
from inferry.backends.native.panels import Floats
from inferry.core.cache_layout import MOST_STEP_TOKENS
from inferry.core.results import Cost
from inferry.system import memory


class TracedDecoder:
    """Runs the steps of a graph that ends in logits, with the GIL released."""

    def __init__(self, graph: Graph, vocab_size: int) -> None:
        self.graph = graph
        self.cache_plan = CachePlan(graph.layer_caches)
        self.activation_bytes = MOST_STEP_TOKENS * graph.activation_bytes()
        self._vocab_size = vocab_size

    def step_work(self, weight_bytes: int) -> StepWork:
        work = self.graph.work
        other_bytes = max(0, weight_bytes - work.shared_bytes)
        return StepWork(work.products, work.shared_bytes, work.own_bytes, other_bytes)

    def load(self, weights: PackedWeights, pages: int, pool: _native.Pool) -> None:
        self._pool = pool
        self._cache_memory = memory.allocate(pages * self.cache_plan.layout.page_bytes)
        self.pages = np.frombuffer(self._cache_memory, np.uint8).reshape(pages, -1)
        cache_parts = self.cache_plan.bind(self.pages)
        self._plan = self.graph.compile(machine.instruction_set(), weights, cache_parts)

    def copy_page(self, source: int, target: int) -> None:
        self.pages[target] = self.pages[source]

    def forward(self, chunks: Sequence[Chunk], given: Floats | None = None) -> Logits:
        """`given` is the graph's input. By default that is the chunks' embeddings."""
        sequences = []
        logit_rows: list[int] = []
        state_rows: list[int] = []
        embeddings: list[Floats] = []
        end = 0
        for chunk in chunks:
            tokens = _point_at_embeddings(chunk, embeddings) if chunk.embeddings else chunk.tokens
            sequences.append((tokens, chunk.start, chunk.page_tables, chunk.state_ends))
            logit_rows += [end + each - chunk.start for each in chunk.logit_positions]
            end += len(tokens)
            if chunk.hidden_out is not None:
                state_rows += range(end - len(chunk.hidden_out), end)
        logits = panels.empty_rows(len(logit_rows), self._vocab_size)
        arrays = {0: logits}
        if embeddings:
            given = np.concatenate(embeddings)
        if given is not None:
            arrays[1] = given

        positions = _sectioned_positions(chunks)
        if self.graph.outputs:
            states = self._run_with_states(arrays, sequences, positions, logit_rows, state_rows)
            _hand_out(states, chunks)
        else:
            self._plan.run(self._pool, arrays, sequences, logit_rows, other_ids=positions)
        return logits[:, : self._vocab_size]

    def _run_with_states(
        self,
        arrays: Mapping[int, Floats],
        sequences: Sequence[tuple[list[int], int, Sequence[Sequence[int]], Sequence[int]]],
        positions: list[list[int]],
        logit_rows: list[int],
        state_rows: list[int],
    ) -> Floats:
        """The last layer runs on both kinds of row, and the output head only on the first."""
        output: Value = self.graph.outputs[0]
        (pause,) = self.graph.pauses
        rows = sorted({*logit_rows, *state_rows})
        place_of = {row: place for place, row in enumerate(rows)}
        states = panels.empty_rows(len(rows), output.width)
        arrays = {**arrays, self.graph.tensor_of(output): states}
        self._plan.run(self._pool, arrays, sequences, rows, end_op=pause, other_ids=positions)
        logit_places = [place_of[row] for row in logit_rows]
        self._plan.run(self._pool, arrays, sequences, logit_places, first_op=pause)
        return states[[place_of[row] for row in state_rows], : output.width]

    def trim(self) -> None:
        self._plan.trim()
        memory.discard(self._cache_memory)

    def take_profile(self) -> dict[str, Cost]:
        return {op: Cost(*cost) for op, cost in self._plan.take_profile().items()}


def _sectioned_positions(chunks: Sequence[Chunk]) -> list[list[int]]:
    """Each token's time, row and column; or nothing, if all are its place in its sequence."""
    if all(chunk.positions is None for chunk in chunks):
        return []
    parts = []
    for chunk in chunks:
        places = np.arange(chunk.start, chunk.start + len(chunk.tokens))
        parts.append(np.tile(places, (3, 1)) if chunk.positions is None else chunk.positions)
    positions: list[list[int]] = np.hstack(parts).tolist()
    return positions


def _hand_out(states: Floats, chunks: Sequence[Chunk]) -> None:
    first = 0
    for chunk in chunks:
        if chunk.hidden_out is not None:
            chunk.hidden_out[:] = states[first : first + len(chunk.hidden_out)]
            first += len(chunk.hidden_out)


def _point_at_embeddings(chunk: Chunk, supplied: list[Floats]) -> list[int]:
    """Adds a chunk's embeddings to the step's. The token -1 - i then stands for row i of those."""
    tokens = chunk.tokens.copy()
    for offset, rows in chunk.embeddings:
        first = -1 - sum(map(len, supplied))
        tokens[offset : offset + len(rows)] = range(first, first - len(rows), -1)
        supplied.append(rows)
    return tokens
