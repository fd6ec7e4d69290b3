"""Stable Diffusion XL."""

from typing import Any, ClassVar

import torch

from inferry.backends.torch.diffusion.families import sd
from inferry.core.images import ImageSettings


class Family(sd.Family):
    title = "SDXL"
    pipeline_class = "StableDiffusionXLPipeline"
    classes: ClassVar = {
        "text_encoder": "CLIPTextModel",
        "text_encoder_2": "CLIPTextModelWithProjection",
        "unet": "UNet2DConditionModel",
        "vae": "AutoencoderKL",
    }
    usual_guidance = 5.0

    def arguments(self) -> dict[str, Any]:
        zeros = self.index.get("force_zeros_for_empty_prompt", True)
        return {"force_zeros_for_empty_prompt": zeros, "add_watermarker": False}

    def vae_type(self, vae: Any, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype == torch.float16 and vae.config.force_upcast else dtype

    def vae_input(self, settings: ImageSettings, latents: torch.Tensor) -> torch.Tensor:
        config = self.pipeline.vae.config
        if config.latents_mean is None or config.latents_std is None:
            return super().vae_input(settings, latents)
        mean, deviation = (
            latents.new_tensor(each)[:, None, None]
            for each in (config.latents_mean, config.latents_std)
        )
        return latents * deviation / config.scaling_factor + mean
