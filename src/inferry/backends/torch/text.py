"""The torch backend for text and vision. Each sequence owns a cache, and decodes are batched."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from inferry.backends.base import Chunk, Logits, StepWork
from inferry.backends.torch import caches, configs
from inferry.backends.torch import device as devices
from inferry.backends.torch.decoder import Decoder, SequenceCache
from inferry.backends.torch.loading import load_decoder, loading, read_config
from inferry.backends.torch.model import TorchModel
from inferry.backends.torch.probe import Probe
from inferry.backends.torch.processor import load_processor
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.readers import open_tensors
from inferry.core.cache_layout import CacheGroup, CacheLayout
from inferry.core.errors import InferryError, UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions

BLOCK_SIZE = 32  # The tokens whose memory one page stands for.
LARGE_MODEL = 2 * 10**9  # From this many weights on, a CPU keeps the checkpoint's float type.
EXTRA_PADDING = 256  # A batch's longest sequence is at most twice its shortest, plus this.

log = logging.getLogger("inferry")


class TorchBackend(TorchModel):
    """Runs a decoder of transformers, whose own cache objects hold each sequence's past."""

    tower = None
    why_no_tower = ""
    drafter = None
    kv = ""
    supports_rollback = False

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits) -> None:
        config = read_config(checkpoint)
        if config.is_encoder_decoder:
            raise UnsupportedModelError(
                f"{checkpoint.source} is an encoder-decoder, which is not supported"
            )
        tensors = open_tensors(checkpoint)
        parameters = tensors.count()
        self.step_work = StepWork(parameters, 2 * parameters)
        device = devices.usable_device(options.device)
        default_dtype = config.dtype if config.dtype in devices.NAMES else torch.float32
        if device.type == "cpu" and parameters < LARGE_MODEL:
            default_dtype = torch.float32
        super().__init__(
            checkpoint, tensors, device, devices.float_type(options.quant, default_dtype)
        )
        self.processor = load_processor(checkpoint, config)
        # `_probe` finds out about these three.
        self._has_cache = True
        self.splits_prompts = True
        self._can_batch = False

        self.architecture = config.model_type
        with loading(checkpoint):
            text = config.get_text_config(decoder=True)
            self.vocab_size = text.vocab_size
            self.max_context = configs.max_context(text)
            # No short probe shows these two, so they are read from the configuration.
            self._rope_switch = configs.rope_switch(text)
            self._counts_padding = configs.counts_padding(text)
            token_bytes = configs.values_per_token(text) * self._dtype.itemsize
        page_bytes = 2 * token_bytes * BLOCK_SIZE  # A cache is copied as it grows, and padded.
        self.cache_layout = CacheLayout(BLOCK_SIZE, page_bytes, [CacheGroup("full")], paged=False)

    def load(self, pages: int, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self.use_threads(threads)
        model = load_decoder(self._checkpoint, bool(self.processor), self._dtype, self._device)
        with loading(self._checkpoint), devices.computing(self._device):
            self._decoder = Decoder(model, self._device, self._dtype)
        self._probe()

    def _probe(self) -> None:
        """Each trial runs with the abilities that those before it have shown."""
        tolerance = 1e-3 if self._dtype == torch.float32 else 0.1
        probe = Probe(self.forward, self.vocab_size, tolerance)
        if not probe.is_causal():
            raise UnsupportedModelError(
                f"{self.architecture} is not supported: its prompt's tokens see those after them"
            )
        if not probe.decodes():
            log.warning(
                "%s has no cache that works, so each token reads all again", self.architecture
            )
            self._has_cache = False
            self.splits_prompts = False
            return
        self.splits_prompts = self._rope_switch == math.inf and probe.splits_prompts()
        self._can_batch = self._decoder.can_stack_caches and not self._counts_padding
        self._can_batch = self._can_batch and probe.batches()
        if not self._can_batch:
            log.warning("%s cannot be batched, so its requests take turns", self.architecture)

    def copy_page(self, source: int, target: int) -> None:
        raise NotImplementedError("the torch backend has no pages")

    def cache_memory(self) -> None:
        return None

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        try:
            with devices.computing(self._device):
                rows = self._logit_rows(chunks)
                stacked = torch.stack(rows) if rows else torch.empty(0, self.vocab_size)
                # A head may have rows that stand for no token, or lack those of unused tokens.
                stacked = pad(stacked, (0, self.vocab_size - stacked.shape[1]), value=-math.inf)
                result: Logits = stacked.float().cpu().numpy()
        except MemoryError:
            raise
        except Exception as error:  # transformers raises all kinds.
            raise InferryError(f"{self.architecture} failed in transformers: {error}") from error
        return result

    def _logit_rows(self, chunks: Sequence[Chunk]) -> list[Any]:
        """Runs the chunks, and gives the logits at their `logit_positions`, in their order."""
        by_chunk: dict[int, list[Any]] = {}
        for batch in self._form_batches(chunks):
            if len(batch) == 1:
                run = self._run_alone if self._has_cache else self._run_uncached
                by_chunk[batch[0]] = run(chunks[batch[0]])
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
            logits = self._decoder.extend(
                [sequence], [tokens], sequence.cache, logits_to_keep, media
            )
            # Counted from the end, since a model may give more logits than it was asked for.
            rows += [logits[0, offset - size] for offset in offsets]
        return rows

    def _run_uncached(self, chunk: Chunk) -> list[Any]:
        """As `_run_alone`, but it runs all the sequence's earlier tokens too."""
        state = chunk.state
        assert state
        if state.media:
            raise UnsupportedModelError("it cannot see images without a cache")
        tokens = state.value.tokens + chunk.tokens if chunk.start else list(chunk.tokens)
        state.value = SequenceCache(tokens=tokens)
        if not chunk.logit_positions:
            return []
        logits = self._decoder.run_uncached(tokens, len(tokens) - chunk.logit_positions[0])
        return [logits[0, position - len(tokens)] for position in chunk.logit_positions]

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
        return self._decoder.extend(sequences, tokens, cache, logits_to_keep=1, media={})[:, -1]
