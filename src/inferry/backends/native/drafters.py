"""What drafts for a native model: a second model, or its own prediction head."""

from collections.abc import Callable, Sequence

import numpy as np

from inferry import _native
from inferry.backends.base import Chunk, Logits
from inferry.backends.native import machine, panels
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.qwen3_5_head import Qwen35Head
from inferry.backends.native.compiler import PackedWeights
from inferry.backends.native.graph import Graph
from inferry.backends.native.loading import load_packed
from inferry.backends.native.opened_model import OpenedModel
from inferry.backends.native.precision import PRECISIONS
from inferry.backends.native.traced_decoder import TracedDecoder
from inferry.backends.native.weights import Layout
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tensors import Tensors
from inferry.core.cache_layout import DRAFT_CONTEXT, DRAFT_OPENING, MOST_DRAFTING_SEQUENCES
from inferry.core.events import Progress
from inferry.core.options import AS_STORED
from inferry.core.results import Cost

PREDICTION_HEAD = "prediction head"


class NativeDrafter:
    """A `Drafter` with packed weights and a cache of its own. It uses the main model's threads."""

    hidden_size = 0
    name: str

    def __init__(self, graph: Graph, layout: Layout, precision: str, decoder: Decoder) -> None:
        """`precision` labels the file of its packed weights."""
        self._traced = TracedDecoder(graph, decoder.vocab_size)
        self._layout = layout
        self._precision = precision
        self.vocab_size = decoder.vocab_size
        self.max_context = decoder.max_context
        self.cache_layout = self._traced.cache_plan.layout
        self.cache_pages = self.cache_layout.pages_to_keep(2 * DRAFT_CONTEXT)
        self.step_work = self._traced.step_work(Layout(graph.weights.all).size)
        self.weight_bytes = layout.size
        cache_bytes = self.cache_pages * self.cache_layout.page_bytes
        self.working_bytes = self._traced.activation_bytes + cache_bytes

    def load(
        self,
        main_weights: PackedWeights,
        pool: _native.Pool,
        disk_quota: int,
        on_progress: Callable[[Progress], None],
    ) -> None:
        tensors = self._traced.graph.tensors
        own = load_packed(self._layout, tensors, self._precision, pool, disk_quota, on_progress)
        self._compile(own._replace(others=main_weights), pool)

    def _compile(self, weights: PackedWeights, pool: _native.Pool) -> None:
        self._traced.load(weights, self.cache_pages, pool)

    def copy_page(self, source: int, target: int) -> None:
        self._traced.copy_page(source, target)

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        return self._traced.forward(chunks)

    def trim(self) -> None:
        self._traced.trim()

    def take_profile(self) -> dict[str, Cost]:
        return self._traced.take_profile()


class SecondModel(NativeDrafter):
    """A whole model with the same vocabulary. Any tower of its own is left out."""

    def __init__(self, checkpoint: Checkpoint, main_quant: str | None) -> None:
        # More than 8 bits would make its drafts slower, and hardly better.
        quant = "q4" if main_quant == "q4" else None
        opened = OpenedModel(checkpoint, quant, DRAFT_CONTEXT)
        graph = Graph(opened.tensors, PRECISIONS[opened.quant])
        opened.trace(graph)
        opened.refuse_unused_tensors()
        layout = Layout(graph.weights.all, graph.tables)
        super().__init__(graph, layout, opened.precision, opened.decoder)
        self.name = checkpoint.source


class PredictionHead(NativeDrafter):
    """One more layer, which guesses the token after next from the main model's final state.

    It reads the main model's embedding and output head where those are packed already.
    """

    name = PREDICTION_HEAD

    def __init__(self, head: Qwen35Head, main: OpenedModel) -> None:
        tensors = Tensors(head.source, main.tensors.stored | head.tensors)
        precision = PRECISIONS[main.quant]
        if main.quant == AS_STORED:  # A quantized model's head is often published as floats.
            precision = precision._replace(layers=panels.Q8)
        self._input_graph = Graph(tensors, precision)
        head.trace_inputs(self._input_graph)
        graph = Graph(tensors, precision)
        head.trace(graph)
        weights = self._input_graph.weights.all | graph.weights.all
        layout = Layout(weight for weight in weights if weight.parts[0][0] not in main.tensors)
        super().__init__(graph, layout, f"{main.precision}, {PREDICTION_HEAD}", main.decoder)
        self.hidden_size = main.decoder.hidden_size
        # The engine keeps the main model's latest states, and this keeps a step's three times more.
        kept_rows = (MOST_DRAFTING_SEQUENCES + 6) * DRAFT_OPENING
        self.working_bytes += kept_rows * self.hidden_size * 4

    def _compile(self, weights: PackedWeights, pool: _native.Pool) -> None:
        super()._compile(weights, pool)
        self._input_plan = self._input_graph.compile(machine.instruction_set(), weights)
        self._pool = pool

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        width = self.hidden_size
        tokens = [token for chunk in chunks for token in chunk.tokens]
        states = np.concatenate([chunk.hidden_in for chunk in chunks])
        normed_tokens = panels.empty_rows(len(tokens), width)
        normed_states = panels.empty_rows(len(tokens), width)
        arrays = {
            0: normed_tokens,
            1: panels.pad(states, len(tokens), panels.padded(width)),
            2: normed_states,
        }
        self._input_plan.run(self._pool, arrays, [(tokens, 0, (), ())])
        joined = np.hstack([normed_tokens[:, :width], normed_states[:, :width]])
        joined = panels.pad(joined, len(tokens), panels.padded(2 * width))
        return self._traced.forward(chunks, joined)

    def trim(self) -> None:
        super().trim()
        self._input_plan.trim()
