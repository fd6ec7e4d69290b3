"""One of transformers' decoders, called on sequences that each own their past."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from inferry.backends.torch import caches

CACHE_NAMES = ("cache", "past_key_values", "state")  # Of a model's argument, and of its output.
TRIAL_TOKENS = [11, 18]
POSITION_SHIFT = "rope_deltas"  # Where Qwen's vision models keep their last prompt's.


@dataclass(eq=False)
class SequenceCache:
    """What a sequence has computed: one row of a cache, which others may share."""

    cache: Any = None
    row: int = 0
    batch_size: int = 1  # The rows of that cache.
    tokens: list[int] = field(default_factory=list)
    # Its next position less its length. An image may take fewer positions than it has tokens.
    position_shift: int = 0
    # What it left in the model's own layers, by layer and attribute.
    layer_states: dict[tuple[Any, str], Any] = field(default_factory=dict)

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


class Decoder:
    """A loaded model. It hides how each architecture takes its inputs, and where it keeps its past.

    Making one runs the model on two tokens, to find that out.
    """

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.model = model
        self._device = device
        self._dtype = dtype
        self._arguments = inspect.signature(model.forward).parameters.keys()
        self._cache_name = next((name for name in CACHE_NAMES if name in self._arguments), None)
        self._returns_cache = True
        self._takes_positions = "position_ids" in self._arguments
        self._state_attributes: list[tuple[Any, str]] = []

        unset = [
            (layer, name)
            for layer in model.modules()
            for name, value in vars(layer).items()
            if value is None and name != POSITION_SHIFT
        ]
        trial = SequenceCache()
        logits = self.extend([trial], [TRIAL_TOKENS], None, logits_to_keep=1, media={})
        # RecurrentGemma only fills a cache that it is given, and keeps states in its layers.
        self._returns_cache = trial.cache is not None
        self._state_attributes = [each for each in unset if torch.is_tensor(getattr(*each))]
        self.can_stack_caches = caches.can_stack(trial.cache) and not self._state_attributes

        if self._takes_positions:  # RoBERTa's begin past its padding token, so it must count them.
            self._takes_positions = False
            own_logits = self.extend([SequenceCache()], [TRIAL_TOKENS], None, 1, {})
            self._takes_positions = bool((own_logits - logits).norm() <= 0.05 * logits.norm())

    def extend(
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
        first = sequences[0]
        inputs = self._inputs(sequences, tokens, cache, logits_to_keep, media)
        if self._cache_name:
            if cache is None and not self._returns_cache:
                cache = transformers.DynamicCache(config=self.model.config)
            inputs[self._cache_name] = cache
        for attribute in self._state_attributes:
            setattr(*attribute, first.layer_states.get(attribute))

        output = self._call(inputs, use_cache=True)

        if self._cache_name and self._returns_cache:
            cache = getattr(output, self._cache_name, None)
        first.layer_states = {each: getattr(*each) for each in self._state_attributes}
        for row, sequence in enumerate(sequences):
            sequence.move_to(cache, row, len(sequences))
            sequence.tokens += tokens[row]
        shift = getattr(self.model.base_model, POSITION_SHIFT, None)
        if media and shift is not None:
            first.position_shift = int(shift)
        return output.logits

    def run_uncached(self, tokens: list[int], logits_to_keep: int) -> Any:
        """The logits of at least the last `logits_to_keep` tokens of a whole text."""
        inputs = self._inputs([SequenceCache()], [tokens], None, logits_to_keep, {})
        return self._call(inputs, use_cache=False).logits

    def _inputs(
        self,
        sequences: list[SequenceCache],
        tokens: list[list[int]],
        cache: Any,
        logits_to_keep: int,
        media: dict[str, Any],
    ) -> dict[str, Any]:
        count = len(tokens[0])
        lengths = torch.tensor([[sequence.length] for sequence in sequences])
        inputs: dict[str, Any] = {"input_ids": torch.tensor(tokens)}
        if cache is None or caches.has_keys(cache):
            longest = sequences[0].length
            left_padding = longest - lengths
            inputs["attention_mask"] = (torch.arange(longest + count) >= left_padding).long()
        if self._takes_positions and not media:
            shifts = torch.tensor([[sequence.position_shift] for sequence in sequences])
            inputs["position_ids"] = lengths + shifts + torch.arange(count)
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = logits_to_keep
        return {name: self._to_device(value) for name, value in (inputs | media).items()}

    def _call(self, inputs: dict[str, Any], use_cache: bool) -> Any:
        body = self.model.base_model
        if hasattr(body, POSITION_SHIFT):
            setattr(body, POSITION_SHIFT, None)
        return self.model(**inputs, use_cache=use_cache, return_dict=True)

    def _to_device(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return value.to(self._device, self._dtype if value.is_floating_point() else None)
