"""Stable Diffusion 1 and 2."""

import math
from typing import Any, ClassVar

import torch

from inferry.backends.torch.diffusion.families.base import BaseFamily
from inferry.core.images import ImageDefaults, ImageSettings

VALUES_PER_CHANNEL = 48  # That the widest block and the skipped outputs hold, for both prompts.
# Stability's names for a residual block's layers, and for those outside the blocks.
RESIDUAL = {
    "in_layers.2": "conv1",
    "out_layers.3": "conv2",
    "emb_layers.1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
OUTER = {
    "input_blocks.0.0": "conv_in",
    "out.2": "conv_out",
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
}


class Family(BaseFamily):
    title = "Stable Diffusion"
    pipeline_class = "StableDiffusionPipeline"
    classes: ClassVar = {
        "text_encoder": "CLIPTextModel",
        "unet": "UNet2DConditionModel",
        "vae": "AutoencoderKL",
        "safety_checker": "StableDiffusionSafetyChecker",
    }
    takes_negative_prompt = True
    usual_guidance = 7.5

    @property
    def size_step(self) -> int:
        return math.lcm(8, super().size_step)

    @property
    def defaults(self) -> ImageDefaults:
        side = self.pipeline.unet.config.sample_size or 64
        height, width = (side, side) if isinstance(side, int) else side
        factor = self.pipeline.vae_scale_factor
        size = (width * factor, height * factor)
        return ImageDefaults(size=size, steps=50, guidance=self.usual_guidance)

    @property
    def embeds_guidance(self) -> bool:
        return self.pipeline.unet.config.time_cond_proj_dim is not None

    def arguments(self) -> dict[str, Any]:
        return {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}

    def prepare(self, dtype: torch.dtype) -> None:
        pipeline = self.pipeline
        config = pipeline.unet.config
        encoders = (getattr(pipeline, name) for name in self.classes if "text" in name)
        wanted = config.encoder_hid_dim or config.cross_attention_dim
        if isinstance(wanted, int):
            width = sum(each.config.hidden_size for each in encoders)
            self.require_width(width, wanted, "the prompt's width")
        self.require_width(
            pipeline.vae.config.latent_channels, config.in_channels, "the VAE's width"
        )

    def check_steps(self, scheduler: Any, steps: int) -> None:
        scheduler.set_timesteps(steps)
        if scheduler.timesteps.max() >= scheduler.config.num_train_timesteps:
            raise ValueError("it was trained with too few")

    def original_names(self) -> dict[str, list[str]]:
        unet = self.pipeline.unet
        names = dict(OUTER)

        def add(original: str, block: Any, ours: str, at: int) -> int:
            """Names a residual block, and any attention after it. Returns how many they are."""
            for theirs, layer in RESIDUAL.items():
                names[f"{original}.0.{theirs}"] = f"{ours}.resnets.{at}.{layer}"
            attentions = getattr(block, "attentions", [])
            if at >= len(attentions):
                return 1
            for layer, _ in attentions[at].named_modules():
                names[f"{original}.1.{layer}"] = f"{ours}.attentions.{at}.{layer}"
            return 2

        number = 1  # Stability numbers each residual block and each downsampler in one run.
        for index, block in enumerate(unet.down_blocks):
            for at in range(len(block.resnets)):
                add(f"input_blocks.{number + at}", block, f"down_blocks.{index}", at)
            number += len(block.resnets) + 1
            names[f"input_blocks.{number - 1}.0.op"] = f"down_blocks.{index}.downsamplers.0.conv"
        add("middle_block", unet.mid_block, "mid_block", 0)
        for theirs, layer in RESIDUAL.items():
            names[f"middle_block.2.{theirs}"] = f"mid_block.resnets.1.{layer}"
        number = 0
        for index, block in enumerate(unet.up_blocks):
            for at in range(len(block.resnets)):
                last = add(f"output_blocks.{number + at}", block, f"up_blocks.{index}", at)
            number += len(block.resnets)
            names[f"output_blocks.{number - 1}.{last}.conv"] = (
                f"up_blocks.{index}.upsamplers.0.conv"
            )
        return {original: [ours] for original, ours in names.items()}

    def encode(self, settings: ImageSettings) -> dict[str, Any]:
        embeddings = self.pipeline.encode_prompt(
            settings.prompt,
            device=self.pipeline.device,
            num_images_per_prompt=1,
            do_classifier_free_guidance=self.is_guided(settings),
            negative_prompt=settings.negative_prompt,
        )
        names = ("prompt", "negative_prompt", "pooled_prompt", "negative_pooled_prompt")
        return {f"{name}_embeds": each for name, each in zip(names, embeddings, strict=False)}

    def vae_input(self, settings: ImageSettings, latents: torch.Tensor) -> torch.Tensor:
        return latents / self.pipeline.vae.config.scaling_factor

    def denoiser_bytes(self, latents: int, value_bytes: int) -> int:
        channels = self.pipeline.unet.config.block_out_channels[0]
        return int(latents * channels * VALUES_PER_CHANNEL * value_bytes)
