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
DEFAULT_CONTEXT = 4096  # For a model that declares none.
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
PADDING_SENSITIVE_KEYS = ("attention_chunk_size", "attn_temperature_tuning")
LARGE_MODEL = 2 * 10**9  # From this many weights on, a CPU keeps the checkpoint's float type.
EXTRA_PADDING = 256  # A batch's longest sequence is at most twice its shortest, plus this.

log = logging.getLogger("inferry")


@dataclass(eq=False)
class SequenceCache:
    """What a sequence has computed: one row of a cache, which others may share."""

    cache: Any = None
    row: int = 0
    batch_size: int = 1  # The rows of that cache.
    tokens: list[int] = field(default_factory=list)
    # Its next position less its length. An image may take fewer positions than it has tokens.
    position_shift: int = 0

    @property
    def length(self) -> int:
        return len(self.tokens)

    def unbatched(self) -> Any:
        """A cache that holds only this sequence."""
        if self.batch_size == 1:
            return self.cache
        return caches.extract(self.cache, self.row, self.length)

    def move_to(self, cache: Any, row: int, batch_size: int) -> None:
        self.cache = cache
        self.row = row
        self.batch_size = batch_size

    def is_at(self, cache: Any, row: int, batch_size: int) -> bool:
        return self.cache is cache and self.row == row and self.batch_size == batch_size


class TorchBackend(TorchModel):
    """Runs a decoder of transformers, whose own cache objects hold each sequence's past."""

    tower = None
    supports_rollback = False

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits) -> None:
        self._checkpoint = checkpoint
        config = read_config(checkpoint)
        if config.is_encoder_decoder:
            raise UnsupportedModelError(
                f"{checkpoint.source} is an encoder-decoder, which is not supported"
            )
        self.parameters = open_tensors(checkpoint).count()
        device = devices.usable_device(options.device)
        default_dtype = config.dtype if config.dtype in devices.NAMES else torch.float32
        if device.type == "cpu" and self.parameters < LARGE_MODEL:
            default_dtype = torch.float32
        super().__init__(device, devices.float_type(options.quant, default_dtype), self.parameters)
        has_vision = "vision_config" in checkpoint.config
        self.processor = TorchProcessor(checkpoint) if has_vision else None
        self.splits_prompts = True  # `_probe` finds out about this and the next.
        self._can_batch = True

        text = config.get_text_config(decoder=True)
        self.architecture = config.model_type
        self.vocab_size = text.vocab_size
        self.max_context = _max_context(text)
        # No short probe shows these two, so they are read from the configuration.
        self._rope_switch = _rope_switch(text)
        # Llama 4 counts padding among its positions.
        self._counts_padding = any(getattr(text, key, None) for key in PADDING_SENSITIVE_KEYS)
        # A cache is copied as it grows, and padded in a batch.
        page_bytes = 2 * _values_per_token(text) * self._dtype.itemsize * BLOCK_SIZE
        self.cache_layout = CacheLayout(BLOCK_SIZE, page_bytes, [CacheGroup("full")], paged=False)

    def load(self, pages: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self.use_threads(threads)
        auto_class = "AutoModelForImageTextToText" if self.processor else "AutoModelForCausalLM"
        self._model = load_model(self._checkpoint, auto_class, self._dtype, self._device)
        self._forward_arguments = inspect.signature(self._model.forward).parameters.keys()
        self._cache_name = "cache" if "cache" in self._forward_arguments else "past_key_values"
        if "cross_attention_mask" in self._forward_arguments:
            raise UnsupportedModelError(
                f"{self.architecture} attends to images apart from its text, which is not supported"
            )
        self._probe()

    def _probe(self) -> None:
        """Each trial runs with the abilities that those before it have shown."""
        tolerance = 1e-3 if self._dtype == torch.float32 else 0.1
        probe = Probe(self.forward, self.vocab_size, tolerance)
        if not probe.decodes():
            raise UnsupportedModelError(
                f"{self.architecture} is not supported: it returns no cache, "
                "or its prompt's tokens see those after them"
            )
        self.splits_prompts = self._rope_switch == math.inf and probe.splits_prompts()
        self._can_batch = not self._counts_padding and probe.batches()
        if not self._can_batch:
            log.warning("%s cannot be batched, so its requests take turns", self.architecture)

    def copy_page(self, source: int, target: int) -> None:
        raise NotImplementedError("the torch backend has no pages")

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        try:
            with devices.computing(self._device):
                rows = self._logit_rows(chunks)
                stacked = torch.stack(rows) if rows else torch.empty(0, self.vocab_size)
                result: Logits = stacked.float().cpu().numpy()
        except (RuntimeError, ValueError, IndexError, AttributeError, TypeError) as error:
            raise InferryError(f"{self.architecture} failed in transformers: {error}") from error
        return result[:, : self.vocab_size]

    def _logit_rows(self, chunks: Sequence[Chunk]) -> list[Any]:
        """Runs the chunks, and gives the logits at their `logit_positions`, in their order."""
        by_chunk: dict[int, list[Any]] = {}
        for batch in self._form_batches(chunks):
            if len(batch) == 1:
                by_chunk[batch[0]] = self._run_alone(chunks[batch[0]])
                continue
            logits = self._decode_batch([chunks[index] for index in batch])
            for index, row in zip(batch, logits, strict=True):
                by_chunk[index] = [row for _ in chunks[index].logit_positions]
        return [row for index in range(len(chunks)) for row in by_chunk[index]]

    def _form_batches(self, chunks: Sequence[Chunk]) -> Iterator[list[int]]:
        """The indices of the chunks that run together.

        Decodes of about one length make a batch, longest first. Every other chunk runs alone.
        """
        batch: list[int] = []
        for index in sorted(range(len(chunks)), key=lambda index: -chunks[index].start):
            chunk = chunks[index]
            is_decode = len(chunk.tokens) == 1 and chunk.start not in (0, self._rope_switch)
            if not (self._can_batch and is_decode):
                yield [index]
                continue
            longest = chunks[batch[0]].start if batch else 0
            too_much_padding = longest > 2 * chunk.start + EXTRA_PADDING
            frequencies_differ = longest > self._rope_switch > chunk.start
            if too_much_padding or frequencies_differ:
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _run_alone(self, chunk: Chunk) -> list[Any]:
        """Runs one sequence's chunk, and gives the logits at its `logit_positions`."""
        state = chunk.state
        assert state
        if 0 < chunk.start <= self._rope_switch < chunk.start + len(chunk.tokens):
            # The cached keys have the old frequencies, so the whole sequence runs again.
            chunk = chunk._replace(tokens=state.value.tokens + chunk.tokens, start=0)
        is_first = chunk.start == 0
        if is_first:
            state.value = SequenceCache()
        sequence: SequenceCache = state.value
        sequence.move_to(sequence.unbatched(), row=0, batch_size=1)
        media = state.media.tensors if state.media and is_first else {}

        # Some models can continue a cache by only one token at a time.
        size = len(chunk.tokens) if self.splits_prompts or is_first else 1
        rows = []
        for first in range(0, len(chunk.tokens), size):
            offsets = [position - sequence.length for position in chunk.logit_positions]
            offsets = [offset for offset in offsets if 0 <= offset < size]
            logits_to_keep = size - min(offsets) if offsets else 1
            tokens = chunk.tokens[first : first + size]
            logits = self._call_model([sequence], [tokens], sequence.cache, logits_to_keep, media)
            # Counted from the end, since a model may give more logits than it was asked for.
            rows += [logits[0, offset - size] for offset in offsets]
        return rows

    def _decode_batch(self, chunks: Sequence[Chunk]) -> Any:
        """Runs one token of each sequence. Their caches are stacked again only for a new batch."""
        sequences: list[SequenceCache] = [chunk.state.value for chunk in chunks if chunk.state]
        cache = sequences[0].cache
        is_same_batch = all(
            sequence.is_at(cache, row, len(sequences)) for row, sequence in enumerate(sequences)
        )
        if not is_same_batch:
            cache = caches.stack([sequence.unbatched() for sequence in sequences])
        tokens = [chunk.tokens for chunk in chunks]
        return self._call_model(sequences, tokens, cache, logits_to_keep=1, media={})[:, -1]

    def _call_model(
        self,
        sequences: list[SequenceCache],
        tokens: list[list[int]],
        cache: Any,
        logits_to_keep: int,
        media: dict[str, Any],
    ) -> Any:
        """Adds tokens to sequences, of which the first is the longest.

        It gives the logits of at least the last `logits_to_keep` tokens of each.
        """
        count = len(tokens[0])
        lengths = torch.tensor([[sequence.length] for sequence in sequences])
        inputs = {"input_ids": torch.tensor(tokens)}
        if cache is None or caches.has_keys(cache):
            longest = sequences[0].length
            left_padding = longest - lengths
            inputs["attention_mask"] = (torch.arange(longest + count) >= left_padding).long()
        if "position_ids" in self._forward_arguments and not media:
            shifts = torch.tensor([[sequence.position_shift] for sequence in sequences])
            inputs["position_ids"] = lengths + shifts + torch.arange(count)
        arguments = {name: self._to_device(value) for name, value in (inputs | media).items()}
        arguments[self._cache_name] = cache
        if "logits_to_keep" in self._forward_arguments:
            arguments["logits_to_keep"] = logits_to_keep

        body = self._model.base_model
        if hasattr(body, "rope_deltas"):  # Qwen's vision models keep their last prompt's shift.
            body.rope_deltas = None
        output = self._model(**arguments, use_cache=True, return_dict=True)

        new_cache = getattr(output, self._cache_name, None)
        for row, sequence in enumerate(sequences):
            sequence.move_to(new_cache, row, len(sequences))
            sequence.tokens += tokens[row]
        if media and getattr(body, "rope_deltas", None) is not None:
            sequences[0].position_shift = int(body.rope_deltas)
        return output.logits

    def _to_device(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return value.to(self._device, self._dtype if value.is_floating_point() else None)


def _max_context(config: Any) -> int:
    for key in CONTEXT_KEYS:
        length: int | None = getattr(config, key, None)
        if length:
            return length
    return DEFAULT_CONTEXT


def _rope_switch(config: Any) -> float:
    """The length past which LongRoPE changes all its frequencies. Other kinds never do."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return math.inf
    length: float = rope["original_max_position_embeddings"]
    return length


def _values_per_token(config: Any) -> int:
    """The size of a token's keys and values. A recurrent layer counts as one that attends."""
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None)
    if not isinstance(kv_heads, int):
        kv_heads = heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * kv_heads * head_size * config.num_hidden_layers)
