"""FLUX.2 klein."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from inferry.backends.torch.diffusion import klein_blocks
from inferry.backends.torch.diffusion.families.streams import TEXT_TOKENS, FluxFamily
from inferry.core.errors import UnsupportedModelError
from inferry.core.images import ImageDefaults, ImageSettings

READ_LAYERS = (9, 18, 27)  # The text encoder's outputs after so many layers are the embedding.


class Family(FluxFamily):
    title = "FLUX.2 klein"
    pipeline_class = "Flux2KleinPipeline"
    classes: ClassVar = {
        "text_encoder": "Qwen3Model",
        "transformer": "Flux2Transformer2DModel",
        "vae": "AutoencoderKLFlux2",
    }
    embedders = "time_guidance_embed"
    double_names: ClassVar = {
        "img_mlp.0": "ff.linear_in",
        "img_mlp.2": "ff.linear_out",
        "txt_mlp.0": "ff_context.linear_in",
        "txt_mlp.2": "ff_context.linear_out",
    }
    single_names: ClassVar = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
    outer_names: ClassVar = {
        f"{name}.lin": f"{name}.linear"
        for name in (
            "double_stream_modulation_img",
            "double_stream_modulation_txt",
            "single_stream_modulation",
        )
    }

    @property
    def takes_guidance(self) -> bool:
        return not self.index.get("is_distilled")

    @property
    def defaults(self) -> ImageDefaults:
        steps, guidance = (50, 4.0) if self.takes_guidance else (4, 1.0)
        return ImageDefaults(size=self.usual_size, steps=steps, guidance=guidance)

    def shorten(self, part: str, module: Any) -> None:
        super().shorten(part, module)
        if part != "text_encoder":
            return
        last = READ_LAYERS[-1]
        if len(module.layers) < last:
            raise UnsupportedModelError(
                f"{self.title} reads layer {last} of its text encoder, "
                f"and this one has {len(module.layers)}"
            )
        if len(module.layers) > last:
            module.layers = module.layers[:last]
            module.norm = torch.nn.Identity()  # It belongs after the layers that were dropped.

    def arguments(self) -> dict[str, Any]:
        return {"is_distilled": not self.takes_guidance}

    def prepare(self, dtype: torch.dtype) -> None:
        pipeline = self.pipeline
        config = pipeline.transformer.config
        text = len(READ_LAYERS) * pipeline.text_encoder.config.hidden_size
        self.require_width(text, config.joint_attention_dim, "the prompt's width")
        latent = self.patch**2 * pipeline.vae.config.latent_channels
        self.require_width(latent, config.in_channels, "the VAE's width")
        if not pipeline.tokenizer.chat_template:
            raise UnsupportedModelError(f"the tokenizer of this {self.title} has no chat template")
        klein_blocks.speed_up(pipeline.transformer, dtype)

    def count_tokens(self, tokenizers: Mapping[str, Any], prompt: str) -> tuple[int, int]:
        tokenizer = tokenizers["tokenizer"]
        turn = {"role": "user", "content": prompt}
        text = tokenizer.apply_chat_template(
            [turn], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return len(tokenizer(text).input_ids), TEXT_TOKENS

    def encode(self, settings: ImageSettings) -> dict[str, Any]:
        prompts = {"prompt_embeds": settings.prompt}
        if self.is_guided(settings):
            prompts["negative_prompt_embeds"] = ""
        return {
            name: self.pipeline.encode_prompt(prompt, text_encoder_out_layers=READ_LAYERS)[0]
            for name, prompt in prompts.items()
        }
