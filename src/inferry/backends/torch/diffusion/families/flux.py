"""FLUX.1: dev, which takes guidance as an input, and schnell, which takes none."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from inferry.backends.torch.diffusion.families.streams import TEXT_TOKENS, FluxFamily
from inferry.core.images import ImageDefaults, ImageSettings


class Family(FluxFamily):
    title = "FLUX.1"
    pipeline_class = "FluxPipeline"
    classes: ClassVar = {
        "text_encoder": "CLIPTextModel",
        "text_encoder_2": "T5EncoderModel",
        "transformer": "FluxTransformer2DModel",
        "vae": "AutoencoderKL",
    }
    embedders = "time_text_embed"
    double_names: ClassVar = {
        "img_mlp.0": "ff.net.0.proj",
        "img_mlp.2": "ff.net.2",
        "img_mod.lin": "norm1.linear",
        "txt_mlp.0": "ff_context.net.0.proj",
        "txt_mlp.2": "ff_context.net.2",
        "txt_mod.lin": "norm1_context.linear",
    }
    single_names: ClassVar = {
        "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
        "linear2": "proj_out",
        "modulation.lin": "norm.linear",
    }

    @property
    def takes_guidance(self) -> bool:
        return bool(self.pipeline.transformer.config.guidance_embeds)

    @property
    def embeds_guidance(self) -> bool:
        return self.takes_guidance

    @property
    def defaults(self) -> ImageDefaults:
        steps, guidance = (28, 3.5) if self.takes_guidance else (4, 0.0)
        return ImageDefaults(size=self.usual_size, steps=steps, guidance=guidance)

    def prepare(self, dtype: torch.dtype) -> None:
        pipeline = self.pipeline
        config = pipeline.transformer.config
        text, pooled = pipeline.text_encoder_2.config, pipeline.text_encoder.config
        self.require_width(text.d_model, config.joint_attention_dim, "T5's width")
        self.require_width(pooled.hidden_size, config.pooled_projection_dim, "CLIP's width")
        latent = self.patch**2 * pipeline.vae.config.latent_channels
        self.require_width(latent, config.in_channels, "the VAE's width")

    def count_tokens(self, tokenizers: Mapping[str, Any], prompt: str) -> tuple[int, int]:
        """CLIP gives only a summary, of the prompt's beginning, as it did in training."""
        return len(tokenizers["tokenizer_2"](prompt).input_ids), TEXT_TOKENS

    def encode(self, settings: ImageSettings) -> dict[str, Any]:
        tokens, pooled, _ = self.pipeline.encode_prompt(settings.prompt)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    def vae_input(self, settings: ImageSettings, latents: torch.Tensor) -> torch.Tensor:
        config = self.pipeline.vae.config
        patches = latents.mT.unflatten(2, (settings.height // self.size_step, -1))
        pixels = torch.nn.functional.pixel_shuffle(patches.contiguous(), self.patch)
        return pixels / config.scaling_factor + (config.shift_factor or 0)
