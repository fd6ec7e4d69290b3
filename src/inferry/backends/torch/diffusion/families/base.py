"""The base class of the families."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from inferry.core.errors import UnsupportedModelError
from inferry.core.images import ImageDefaults, ImageSettings


class BaseFamily:
    """What sets one family of models apart: its classes, defaults, prompts and layer names.

    A family works through diffusers' own pipeline, whose modules have weights only in their stage.
    """

    title: ClassVar[str]
    pipeline_class: ClassVar[str]
    classes: ClassVar[Mapping[str, str]]  # Of each part, in diffusers or transformers.
    patch: ClassVar[int] = 1  # The side of one token, in latent pixels.
    takes_negative_prompt: ClassVar[bool] = False

    pipeline: Any

    def __init__(self, index: Mapping[str, Any]) -> None:
        self.index = index

    def shorten(self, part: str, module: Any) -> None:
        """Drops what is never run, so that it is never loaded."""
        if part == "vae":
            module.encoder = module.quant_conv = None

    def arguments(self) -> dict[str, Any]:
        """What the pipeline is made with, beside its parts."""
        return {}

    def prepare(self, dtype: torch.dtype) -> None:
        """Called once the pipeline exists. It may refuse the model."""

    def require_width(self, found: int, wanted: int, what: str) -> None:
        if found != wanted:
            raise UnsupportedModelError(
                f"the parts of this {self.title} do not fit together: {what} is {found}, "
                f"and the denoiser takes {wanted}"
            )

    @property
    def size_step(self) -> int:
        return int(self.pipeline.vae_scale_factor * self.patch)

    @property
    def defaults(self) -> ImageDefaults:
        raise NotImplementedError

    @property
    def takes_guidance(self) -> bool:
        return True

    @property
    def embeds_guidance(self) -> bool:
        """Whether guidance is an input, and needs no second prompt."""
        return False

    def is_guided(self, settings: ImageSettings) -> bool:
        return self.takes_guidance and not self.embeds_guidance and settings.guidance > 1

    def count_tokens(self, tokenizers: Mapping[str, Any], prompt: str) -> tuple[int, int]:
        """The prompt's tokens and the most that are read, by the tokenizer with the least room."""
        counts = [
            (len(each(prompt).input_ids), each.model_max_length) for each in tokenizers.values()
        ]
        return max(counts, key=lambda count: count[0] - count[1])

    def check_steps(self, scheduler: Any, steps: int) -> None:
        """Raises a ValueError if the scheduler cannot take so many steps."""

    def original_names(self) -> dict[str, list[str]]:
        """The denoiser's layers as its first release names them, which kohya's LoRAs follow."""
        raise NotImplementedError

    def encode(self, settings: ImageSettings) -> dict[str, Any]:
        """The pipeline's arguments that stand for the prompts."""
        raise NotImplementedError

    def vae_input(self, settings: ImageSettings, latents: torch.Tensor) -> torch.Tensor:
        """The denoiser's result in the shape and scale that the VAE decodes."""
        return latents

    def vae_type(self, vae: Any, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def denoiser_bytes(self, latents: int, value_bytes: int) -> int:
        """About the most that its activations take, for a picture of so many latent pixels."""
        raise NotImplementedError
