"""The torch backend for text and vision. Each sequence owns a cache, and decodes are batched."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from inferry.backends.base import Chunk, Logits
from inferry.backends.torch import caches
from inferry.backends.torch import device as devices
from inferry.backends.torch.loading import load_model, read_config
from inferry.backends.torch.model import TorchModel
from inferry.backends.torch.probe import Probe
from inferry.backends.torch.processor import TorchProcessor
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.readers import open_tensors
from inferry.core.cache_layout import CacheGroup, CacheLayout
from inferry.core.errors import InferryError, UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions

BLOCK_SIZE = 32  # The tokens whose memory one page stands for.
USUAL_CONTEXT = 4096  # For a model that declares none.
CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
UNPADDED = ("attention_chunk_size", "attn_temperature_tuning")
LARGE = 2 * 10**9  # From this many weights on, a CPU keeps the checkpoint's float type.
PADDING = 256  # A batch's longest sequence is at most twice its shortest, and this much.

log = logging.getLogger("inferry")


@dataclass(eq=False)
class Past:
    """What a sequence has computed: one row of a cache, which others may share."""

    cache: Any = None
    row: int = 0
    rows: int = 1
    tokens: list[int] = field(default_factory=list)
    shift: int = 0  # Its next position less its length. An image may take fewer than its tokens.

    @property
    def length(self) -> int:
        return len(self.tokens)

    def alone(self) -> Any:
        return self.cache if self.rows == 1 else caches.extract(self.cache, self.row, self.length)


class TorchBackend(TorchModel):
    """Runs a decoder of transformers, whose own cache objects hold each sequence's past."""

    tower = None
    supports_rollback = False

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits) -> None:
        self._checkpoint, config = checkpoint, read_config(checkpoint)
        if config.is_encoder_decoder:
            raise UnsupportedModelError(
                f"{checkpoint.source} is an encoder-decoder, which is not supported"
            )
        self.parameters = open_tensors(checkpoint).count()
        device = devices.usable_device(options.device)
        stored = config.dtype if config.dtype in devices.NAMES else torch.float32
        small = device.type == "cpu" and self.parameters < LARGE
        dtype = devices.float_type(options.quant, torch.float32 if small else stored)
        super().__init__(device, dtype, self.parameters)
        self.processor = (
            TorchProcessor(checkpoint) if "vision_config" in checkpoint.config else None
        )
        self.splits_prompts = True
        self._batches = True

        text = config.get_text_config(decoder=True)
        self.architecture, self.vocab_size = config.model_type, text.vocab_size
        declared = (getattr(text, name, None) for name in CONTEXT_NAMES)
        self.max_context = next(filter(None, declared), USUAL_CONTEXT)
        # No short probe shows these two. LongRoPE changes all its frequencies past some length,
        rope = getattr(text, "rope_parameters", None) or {}
        switches = rope.get("rope_type") == "longrope"
        self._switch = rope["original_max_position_embeddings"] if switches else math.inf
        # and Llama 4 counts padding among its positions.
        self._minds_padding = any(getattr(text, name, None) for name in UNPADDED)
        # A cache is copied as it grows, and padded in a batch.
        page_bytes = 2 * _values_per_token(text) * self._dtype.itemsize * BLOCK_SIZE
        self.cache_layout = CacheLayout(BLOCK_SIZE, page_bytes, [CacheGroup("full")], paged=False)

    def load(self, pages: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self.use_threads(threads)
        auto_class = "AutoModelForImageTextToText" if self.processor else "AutoModelForCausalLM"
        self._model = load_model(self._checkpoint, auto_class, self._dtype, self._device)
        self._takes = inspect.signature(self._model.forward).parameters.keys()
        self._cache_name = "cache" if "cache" in self._takes else "past_key_values"
        if "cross_attention_mask" in self._takes:
            raise UnsupportedModelError(
                f"{self.architecture} attends to images apart from its text, which is not supported"
            )
        self._probe()

    def _probe(self) -> None:
        """Each trial runs with the abilities that those before it have shown."""
        probe = Probe(self.forward, self.vocab_size, 1e-3 if self._dtype == torch.float32 else 0.1)
        if not probe.decodes():
            raise UnsupportedModelError(
                f"{self.architecture} is not supported: it returns no cache, "
                "or its prompt's tokens see those after them"
            )
        self.splits_prompts = self._switch == math.inf and probe.splits_prompts()
        self._batches = not self._minds_padding and probe.batches()
        if not self._batches:
            log.warning("%s cannot be batched, so its requests take turns", self.architecture)

    def copy_page(self, source: int, target: int) -> None:
        raise NotImplementedError("the torch backend has no pages")

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        rows: dict[int, list[Any]] = {}
        try:
            with devices.computing(self._device):
                for group in self._groups(chunks):
                    if len(group) == 1:
                        rows[group[0]] = self._advance(chunks[group[0]])
                        continue
                    logits = self._decode([chunks[at] for at in group])
                    rows |= {
                        at: [row] * len(chunks[at].logit_positions)
                        for at, row in zip(group, logits, strict=True)
                    }
                ordered = [row for at in range(len(chunks)) for row in rows[at]]
                stacked = torch.stack(ordered) if ordered else torch.empty(0, self.vocab_size)
                result: Logits = stacked.float().cpu().numpy()
        except (RuntimeError, ValueError, IndexError, AttributeError, TypeError) as error:
            raise InferryError(f"{self.architecture} failed in transformers: {error}") from error
        return result[:, : self.vocab_size]

    def _groups(self, chunks: Sequence[Chunk]) -> Iterator[list[int]]:
        """Decodes of about one length, longest first; and every other chunk alone."""
        group: list[int] = []
        for at in sorted(range(len(chunks)), key=lambda at: -chunks[at].start):
            chunk = chunks[at]
            if not (
                self._batches and chunk.start not in (0, self._switch) and len(chunk.tokens) == 1
            ):
                yield [at]
                continue
            longest = chunks[group[0]].start if group else 0
            if longest > 2 * chunk.start + PADDING or longest > self._switch > chunk.start:
                yield group
                group = []
            group.append(at)
        if group:
            yield group

    def _advance(self, chunk: Chunk) -> list[Any]:
        """One sequence's wanted rows."""
        state = chunk.state
        assert state
        if 0 < chunk.start <= self._switch < chunk.start + len(chunk.tokens):
            chunk = chunk._replace(tokens=state.value.tokens + chunk.tokens, start=0)
        if not chunk.start:
            state.value = Past()
        past: Past = state.value
        past.cache, past.row, past.rows = past.alone(), 0, 1
        media = state.media.tensors if state.media and not chunk.start else {}
        size = len(chunk.tokens) if self.splits_prompts or not chunk.start else 1
        rows = []
        for first in range(0, len(chunk.tokens), size):
            wanted = [
                at - past.length for at in chunk.logit_positions if 0 <= at - past.length < size
            ]
            kept = size - min(wanted, default=size - 1)
            logits = self._run(
                [past], [chunk.tokens[first : first + size]], past.cache, kept, media
            )
            rows += [logits[0, at - size] for at in wanted]
        return rows

    def _decode(self, chunks: Sequence[Chunk]) -> Any:
        """The caches are stacked again only when the batch has changed."""
        pasts: list[Past] = [chunk.state.value for chunk in chunks if chunk.state]
        cache = pasts[0].cache
        if any(
            (each.cache, each.row, each.rows) != (cache, row, len(pasts))
            for row, each in enumerate(pasts)
        ):
            cache = caches.stack([each.alone() for each in pasts])
        return self._run(pasts, [chunk.tokens for chunk in chunks], cache, 1, {})[:, -1]

    def _run(
        self,
        pasts: list[Past],
        tokens: list[list[int]],
        cache: Any,
        kept: int,
        media: dict[str, Any],
    ) -> Any:
        """Gives the logits of at least the last `kept` tokens."""
        count, body = len(tokens[0]), self._model.base_model
        lengths, shifts = torch.tensor([(each.length, each.shift) for each in pasts]).T[:, :, None]
        longest = pasts[0].length
        inputs = {"input_ids": torch.tensor(tokens)}
        if cache is None or caches.has_keys(cache):
            inputs["attention_mask"] = (torch.arange(longest + count) >= longest - lengths).long()
        if "position_ids" in self._takes and not media:
            inputs["position_ids"] = lengths + shifts + torch.arange(count)
        if hasattr(body, "rope_deltas"):  # Qwen's vision models keep their last prompt's shift.
            body.rope_deltas = None
        feed = {name: self._to_device(value) for name, value in (inputs | media).items()}
        feed |= {"logits_to_keep": kept} if "logits_to_keep" in self._takes else {}
        output = self._model(**feed, **{self._cache_name: cache}, use_cache=True, return_dict=True)
        for row, each in enumerate(pasts):
            each.cache, each.row, each.rows = (
                getattr(output, self._cache_name, None),
                row,
                len(pasts),
            )
            each.tokens += tokens[row]
        if media and getattr(body, "rope_deltas", None) is not None:
            pasts[0].shift = int(body.rope_deltas)
        return output.logits

    def _to_device(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return value.to(self._device, self._dtype if value.is_floating_point() else None)


def _values_per_token(config: Any) -> int:
    """In the keys and values of all layers. A recurrent layer counts as one that attends."""
    heads = getattr(config, "num_attention_heads", None) or 1
    shared, size = getattr(config, "num_key_value_heads", None), getattr(config, "head_dim", None)
    width = (shared if isinstance(shared, int) else heads) * (size or config.hidden_size // heads)
    return int(2 * width * config.num_hidden_layers)
