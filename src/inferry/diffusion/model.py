"""Turns a request into a plan that is known to be good, before any weight is read."""

import math
from pathlib import Path
from typing import NamedTuple

import msgspec

from inferry.backends.diffusion import DiffusionBackend, Loras
from inferry.checkpoints.diffusion import DiffusionCheckpoint
from inferry.checkpoints.lora import LoraFile
from inferry.core.errors import InvalidRequestError
from inferry.core.images import ImageSettings, Lora, Size
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.requests import ImageRequest


class ImagePlan(NamedTuple):
    """What an image job will draw, with every default filled in and every LoRA opened."""

    pictures: list[ImageSettings]  # They differ only in their seeds.
    loras: Loras


class ImageModel:
    """Checks requests against one model. It reads no weights, so any thread may call it."""

    def __init__(
        self,
        checkpoint: DiffusionCheckpoint,
        options: ModelOptions,
        limits: Limits,
        backend: DiffusionBackend,
    ) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self._limits = limits
        self._backend = backend
        self.defaults = options.image_defaults.over(backend.defaults)

    def plan(self, request: ImageRequest) -> ImagePlan:
        backend = self._backend
        chosen = request.given.over(self.defaults)
        chosen.enforce(self._limits)
        assert chosen.size
        assert chosen.steps
        assert chosen.guidance is not None
        self._check_size(chosen.size)
        settings = ImageSettings(
            prompt=request.prompt,
            negative_prompt=request.negative_prompt,
            seed=request.seed,
            width=chosen.size[0],
            height=chosen.size[1],
            steps=chosen.steps,
            guidance=chosen.guidance,
            loras=[(lora.name, lora.scale) for lora in request.loras],
            model=_public_name(self._options.source),
            revision=self._checkpoint.root.revision,
            parts={name: _public_name(path) for name, path in self._checkpoint.elsewhere.items()},
            family=backend.architecture,
            scheduler=backend.scheduler,
            quantization=backend.precision,
            vae_tile=backend.tile_for(chosen.size),
        )
        backend.check(settings)
        seeds = range(request.seed, request.seed + request.n)
        return ImagePlan(
            [msgspec.structs.replace(settings, seed=seed) for seed in seeds],
            [(self._open_lora(lora), lora.scale) for lora in request.loras],
        )

    def _check_size(self, size: Size) -> None:
        step = self._backend.size_step
        if all(side % step == 0 for side in size):
            return
        most = max(step, self._limits.image_side // step * step)
        below = [max(step, side // step * step) for side in size]
        above = [min(most, math.ceil(side / step) * step) for side in size]
        nearest = " or ".join(dict.fromkeys(f"{w}x{h}" for w, h in (below, above)))
        raise InvalidRequestError(
            f"size is {size[0]}x{size[1]}, and this model's sides are multiples of {step}; "
            f"the nearest is {nearest}",
            param="size",
        )

    def _open_lora(self, lora: Lora) -> LoraFile:
        named = self._options.loras
        path = lora.path or named.get(lora.name)
        if not path:
            raise InvalidRequestError(
                f"this model has no LoRA named {lora.name[:200]!r}; its configuration names "
                f"{', '.join(named) or 'none'}",
                param="loras",
            )
        return LoraFile(lora.name, Path(path), self._backend.layers)


def _public_name(source: str) -> str:
    """A source without its folders, which a picture that is passed on should not reveal."""
    return Path(source).name if Path(source).is_absolute() else source
