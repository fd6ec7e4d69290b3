"""What tells one model from another, when a run decides which earlier results still hold.

A model is known in two ways. Its identity is its name or path with its options, and is always at
hand. Its fingerprint follows its weights, and decides wherever both runs had one.

These texts are hashed into batch outputs and OCR journals. Changing one makes stored work run
again. For OCR with a local model, the identity comes from `TextModel.as_vision_model`.
"""

import asyncio
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from inferry.core.options import ModelOptions
from inferry.service.catalog import CatalogConfig
from inferry.system.concurrency import to_cancellable_thread
from inferry.targets.base import Target

_SHAPING_OPTIONS = ("source", "quant", "kv", "truncate", "onnx_file")


class Stamp(NamedTuple):
    """What is stored with a result: two hashes of its request, each with its model in it."""

    by_identity: str
    by_weights: str | None = None

    def holds_for(self, now: "Stamp") -> bool:
        if self.by_weights and now.by_weights:
            return self.by_weights == now.by_weights
        return self.by_identity == now.by_identity

    def shows_replaced_weights(self, now: "Stamp") -> bool:
        """If so, that model's results which have no fingerprint are from older weights too."""
        return self.by_identity == now.by_identity and not self.holds_for(now)


class Fingerprints:
    """The fingerprints of one run's models.

    Each is taken before its model answers. If the weights then change under the run, its results
    have the old fingerprint, and the next run makes them all again.
    """

    def __init__(self, target: Target) -> None:
        self.known: dict[str | None, str | None] = {}
        self._target = target
        self._asked_again: set[str | None] = set()
        self._lock = asyncio.Lock()

    async def learn(self, models: Sequence[str | None]) -> None:
        self.known.update(zip(models, await self._target.fingerprints(models), strict=True))

    async def note_answer(self, model: str | None) -> None:
        """A model that had no fingerprint may have been downloaded to give this answer."""
        if self.known[model] is None:
            async with self._lock:
                if model not in self._asked_again:
                    self._asked_again.add(model)
                    await self.learn([model])


async def catalog_fingerprints(
    config: CatalogConfig,
    models: Sequence[str | None],
    fingerprint_of: Callable[[str, ModelOptions], str | None],
) -> list[str | None]:
    """`Target.fingerprints` for local models. `fingerprint_of` gets each one's served name."""

    def combined(model: str | None) -> str | None:
        found = [fingerprint_of(*each) for each in _candidates(config, model).items()]
        return " ".join(map(str, found)) if any(found) else None

    return await to_cancellable_thread(lambda: [combined(model) for model in models])


def remote_identity(model: str | None) -> str:
    """Only the name counts, and not the server's address."""
    return f"served: {model or ''}"


def row_identity(config: CatalogConfig, model: str | None) -> str:
    described = [_describe(options) for options in _candidates(config, model).values()]
    return json.dumps(described, sort_keys=True)


def _candidates(config: CatalogConfig, model: str | None) -> dict[str, ModelOptions]:
    """The local model that a row names; or, where it names none, all that could answer it."""
    if model:
        options = config.options_for(model)
        return {config.served_name(model): options} if options else {}
    names = config.defaults or config.named
    return {name: config.named[name] for name in names if name in config.named}


def _describe(options: ModelOptions) -> dict[str, object]:
    """Only options that are set count, so adding an option leaves stored hashes as they were."""
    defaults = msgspec.structs.asdict(options.defaults)
    described = {name: value for name, value in defaults.items() if value is not None}
    for name in _SHAPING_OPTIONS:
        if getattr(options, name):
            described[name] = getattr(options, name)
    return described
